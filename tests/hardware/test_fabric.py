"""Ports in a made-up sysfs: by themselves, and under a real job on two nodes."""

import errno
import subprocess
from pathlib import Path

from stallwatch_agent import fabric
from tests.launchers.cluster import NODES, Cluster
from tests.support.hardware import Ports
from tests.support.tools import STALLWATCH, wait_for


def test_a_port_is_followed_from_the_jobs_start(tmp_path, monkeypatch):
    ports = Ports(tmp_path)
    ports.add("symbol_error", 500)
    monkeypatch.setattr(fabric, "ROOT", ports.folder)
    cabled, spare = fabric.find_ports()
    port = cabled.read()
    assert (port.name, port.is_down, port.errors, port.retries) == ("mlx5_0:1", False, None, None)
    assert spare.read().is_down and not spare.was_up and not spare.has_gone_down()
    ports.add("symbol_error", 2)
    ports.add("local_ack_timeout_err", 5)
    ports.add("link_downed")
    port = cabled.read()
    assert (port.flaps.count, port.errors.count, port.retries.count) == (1, 2, 5)
    ports.add("symbol_error", -502)
    assert cabled.read().errors.count == 2
    wait_for(lambda: ports.add("port_rcv_data", 10**9) or cabled.read().bytes_per_s, "a rate")
    ports.go_down()
    assert [(p.is_down, p.flaps.count) for p in (cabled.read(), cabled.read())] == [(True, 2)] * 2
    assert cabled.has_gone_down()


def test_a_counter_that_is_refused_is_not_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(fabric, "ROOT", Ports(tmp_path).folder)
    asked, read_bytes = [], Path.read_bytes

    def read(path):
        if path.name == "symbol_error":
            asked.append(path)
            raise OSError(errno.EINVAL, "Invalid argument")
        return b"N/A (no PMA)\n" if path.name == "port_xmit_data" else read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read)
    cabled, _ = fabric.find_ports()
    assert not cabled.read().is_down and cabled.read().bytes_per_s is None
    assert len(asked) == 1


def test_the_port_that_went_down_is_blamed_for_packets_that_do_not_arrive(tmp_path):
    ports = {name: Ports(tmp_path / name) for name in NODES}
    with Cluster(tmp_path) as cluster:
        for name in NODES:
            mount = "mount", "--bind", ports[name].folder.parent, "/sys/class"
            subprocess.run([*cluster.on(name), *mount], check=True)
        launch = cluster.launcher("torch", 2, ["healthy.py", "steady"])
        command = [STALLWATCH, "run", "--stall-after", "4", "--", *launch.command]
        variables = launch.variables | {"FRAMEWORK": "torch", "PAUSE": "600"}
        with cluster.start(tmp_path, command, variables) as job:
            job.await_output("training", 2)
            job.await_output("watching 2 of 2")
            ports["node-b"].go_down()
            cluster.drop_packets("node-b", "ip saddr != 10.99.0.1 iifname eth0")
            ports["node-a"].add("local_ack_timeout_err", 9)
            page = job.page()
    assert (page["kind"], page["hosts"], page["fault_in"]) == (
        "transport_stall",
        ["node-b"],
        "machine",
    )
    assert page["summary"].startswith("Port mlx5_0:1 of node-b is down")
    assert "of node-a has had 9 packets" in str(page["evidence"])
