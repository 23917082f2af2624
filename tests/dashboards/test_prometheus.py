"""A real job stalls under a real server, Prometheus and Alertmanager."""

import contextlib
import json
import re
import subprocess

import httpx2
import yaml

from tests.support import jobs
from tests.support.hardware import Gpus, Ports
from tests.support.receivers import Inbox
from tests.support.server import Server
from tests.support.tools import ROOT, STALLWATCH, need_root, program, wait_for

READ, REPORT = "read-0123456789abcdef", "report-0123456789abcdef"
RULES = ROOT / "dashboards/prometheus/rules.yml"


@contextlib.contextmanager
def started(folder, name, config, *options):
    """Yields the address that it listens on."""
    settings, log = folder / f"{name}.yml", folder / f"{name}.log"
    settings.write_text(yaml.safe_dump(config))
    command = [program(name), f"--config.file={settings}", "--web.listen-address=127.0.0.1:0"]
    with log.open("w") as output:
        process = subprocess.Popen([*command, *options], stdout=output, stderr=output)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r'"Listening on".* address=(\S+)\s', log.read_text())

    try:
        yield wait_for(address, log.read_text)[1]
    finally:
        process.kill()
        process.wait()


def alertmanager(folder, inbox):
    config = {
        "route": {"receiver": "inbox", "group_by": ["..."], "group_wait": "0s"},
        "receivers": [{"name": "inbox", "webhook_configs": [{"url": inbox.url}]}],
    }
    options = f"--storage.path={folder / 'alerts'}", "--cluster.listen-address="
    return started(folder, "prometheus-alertmanager", config, *options)


def prometheus(folder, server, alerts_to):
    scraped = {
        "job_name": "stallwatch",
        "authorization": {"credentials": READ},
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alerts_to]}]}]},
        "scrape_configs": [scraped],
    }
    options = f"--storage.tsdb.path={folder / 'series'}", "--rules.alert.resend-delay=1s"
    return started(folder, "prometheus", config, *options)


def queries(job_id):
    """Those of every panel, with the variables filled in as Grafana would."""
    found = {}
    for path in (ROOT / "dashboards/grafana").glob("*.json"):
        for panel in json.loads(path.read_text())["panels"]:
            for target in panel.get("targets", []):
                query = target["expr"].replace("$job", job_id).replace("$__rate_interval", "1m")
                found[path.stem, panel["title"], target["refId"]] = query
    return found


def test_every_panel_has_data_and_the_alert_reaches_alertmanager(tmp_path):
    need_root()
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        pages, alerts = enter(Inbox()), enter(Inbox())
        tokens = f'read_token = "{READ}"\nreport_token = "{REPORT}"'
        server = enter(
            Server(tmp_path / "server", tokens, token=READ, STALLWATCH_WEBHOOK=pages.url)
        )
        address = enter(prometheus(tmp_path, server, enter(alertmanager(tmp_path, alerts))))
        api = enter(httpx2.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60))
        options = ["--server", server.url, "--token", REPORT]
        gpus, launch = Gpus(tmp_path, count=1), jobs.launcher("mpi4py", 4).command
        # MPI must not take the made-up adapters for real ones.
        hidden = ["unshare", "--mount", "sh", "-c", 'umount /sys/class && exec "$@"', "sh"]
        run = [*Ports(tmp_path).prefix(), STALLWATCH, "run", *options, "--", *hidden, *launch]
        script = ROOT / "tests/web/jobs/train.py"
        variables = gpus.variables | {"FRAMEWORK": "mpi4py"}
        job = enter(jobs.Job(tmp_path, [*run, script.name], None, variables, cwd=script.parent))

        def ask(query):
            response = api.get("/query", params={"query": query})
            if response.status_code == 503:
                return []  # It is still starting.
            assert response.status_code == 200, f"{query}: {response.text}"
            return [
                (one["metric"], float(one["value"][1])) for one in response.json()["data"]["result"]
            ]

        job.wait_for(lambda: ask("stallwatch_job_checkpoint_age_seconds"), "a scraped checkpoint")
        gpus.set(
            0, processes="\n".join(f"{rank.pid} 1" for rank in job.processes_running("train.py"))
        )
        assert not ask('ALERTS{alertstate="firing"}')
        (tmp_path / "stall").touch()
        job_id = job.page("uneven_batches")["job_id"]

        alert = job.wait_for(lambda: alerts.taken, "an alert")[0].json["alerts"][0]
        assert alert["labels"]["alertname"] == "StallwatchJobIncident"
        assert alert["annotations"]["summary"] == f"{job_id} needs a look: uneven_batches"

        panels = queries(job_id)
        recorded = re.findall(r"record: (\S+)", RULES.read_text())
        wait_for(lambda: ask("sum(user:stallwatch_idle_ranks:sum) == 4"), "a stalled job")

        def without_data():
            return [query for query in (*panels.values(), *recorded) if not ask(query)]

        wait_for(lambda: not without_data(), lambda: f"data for {without_data()}")
        assert ask(panels["cluster", "Ranks standing still", "A"]) == [({}, 4)]
        assert [labels["rank"] for labels, _ in ask(panels["job", "Ranks to look at", "A"])] == [
            "2"
        ]
        batches = ask(panels["job", "Batches in this pass", "A"])
        assert {labels["rank"]: n for labels, n in batches} == {"0": 10, "1": 10, "2": 9, "3": 10}
        choices = api.get("/label/training_job/values", params={"match[]": "stallwatch_job_info"})
        assert choices.json()["data"] == [job_id]
        rules = [
            rule for group in api.get("/rules").json()["data"]["groups"] for rule in group["rules"]
        ]
        assert {rule["health"] for rule in rules} == {"ok"}
        scrape = server.request("GET", "/metrics").content
        subprocess.run([program("promtool"), "check", "metrics"], input=scrape, check=True)

        server.kill()
        wait_for(lambda: ask('ALERTS{alertname="StallwatchDown"}'), "the outage to be noticed")
