"""The series of the GPUs and ports that belong to the ranks which have series."""

from collections.abc import Callable
from functools import partial

from stallwatch_agent.wire.hardware import Gpu, Port
from stallwatch_server.diagnosis.facts.fabric import ports_of
from stallwatch_server.diagnosis.facts.gpus import gpus_of, meaning_of
from stallwatch_server.diagnosis.model import Rank
from stallwatch_server.text.words import printable

Add = Callable[..., None]

_DEVICES_OF_A_HOST = 16


def add_hardware(add: Add, ranks: list[Rank]) -> None:
    pids = {(rank.node, rank.report.pid) for rank in ranks}
    for host, node in {printable(rank.node.host): rank.node for rank in ranks}.items():
        gpus = {gpu.index: gpu for gpu in gpus_of(node) if any((node, p) in pids for p in gpu.pids)}
        for index, gpu in list(gpus.items())[:_DEVICES_OF_A_HOST]:
            _add_gpu(partial(add, host=host, gpu=str(index)), gpu)
        if gpus:
            driver = node.evidence["gpus"].driver
            add("gpu_driver_silent_seconds", driver.silent_s if driver else 0, host=host)
        ports = {printable(port.name): port for port in ports_of(node)[:_DEVICES_OF_A_HOST]}
        for name, port in ports.items():
            _add_port(partial(add, host=host, port=name), port)


def _add_gpu(add: Add, gpu: Gpu) -> None:
    add("gpu_celsius", gpu.celsius)
    add("gpu_utilization_ratio", gpu.utilization)
    add("gpu_throttled_ratio", gpu.throttled)
    add("gpu_failed", any(meaning_of(error).gravity == "fatal" for error in gpu.errors))
    for kind in ("xid", "memory", "link_errors"):
        count = sum(
            error.count for error in gpu.errors if error.kind == kind and not error.was_there
        )
        add("gpu_errors_total", count, kind=kind)


def _add_port(add: Add, port: Port) -> None:
    add("port_up", not port.is_down)
    add("port_bytes_per_second", port.bytes_per_s)
    for kind, tally in {
        "flaps": port.flaps,
        "errors": port.errors,
        "retries": port.retries,
    }.items():
        add("port_errors_total", tally.count if tally else 0, kind=kind)
