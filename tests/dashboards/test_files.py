"""The committed dashboards and rules."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.support.tools import ROOT, program

GRAFANA, PROMETHEUS = ROOT / "dashboards/grafana", ROOT / "dashboards/prometheus"


def test_the_committed_dashboards_are_what_the_generator_writes(tmp_path):
    subprocess.run([sys.executable, "-m", "dashboards.generator", tmp_path], cwd=ROOT, check=True)
    written, committed = (
        {path.name: path.read_text() for path in folder.glob("*.json")}
        for folder in (tmp_path, GRAFANA)
    )
    assert written == committed, "run python -m dashboards.generator"


@pytest.mark.parametrize("name", ["cluster", "job"])
def test_a_dashboard_can_be_provisioned_with_any_prometheus(name):
    dashboard = json.loads((GRAFANA / f"{name}.json").read_text())
    assert dashboard["uid"] == f"stallwatch-{name}" and not {"id", "__inputs"} & set(dashboard)
    variable = dashboard["templating"]["list"][0]
    assert (variable["name"], variable["type"]) == ("datasource", "datasource")
    panels = dashboard["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    covered = []
    for panel in panels:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        covered += [(x + i, y + j) for i in range(width) for j in range(height)]
        for asker in (panel, *panel["targets"]) if panel["type"] != "row" else ():
            assert asker["datasource"]["uid"] == "${datasource}"
    rows = range(len(covered) // 24)
    assert sorted(covered) == [(x, y) for x in range(24) for y in rows], "an overlap or a hole"


@pytest.mark.parametrize("arguments", ["check rules rules.yml", "test rules rules.test.yml"])
def test_promtool_accepts_the_rules(arguments):
    subprocess.run([program("promtool"), *arguments.split()], cwd=PROMETHEUS, check=True)


def test_every_alert_has_a_case_in_which_it_fires_and_is_documented():
    groups = yaml.safe_load((PROMETHEUS / "rules.yml").read_text())["groups"]
    rules = [rule for group in groups for rule in group["rules"]]
    tests = yaml.safe_load((PROMETHEUS / "rules.test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in rules if "alert" in rule}
    manual = (ROOT / "docs/grafana.md").read_text()
    assert not [rule for rule in rules if f"`{rule.get('alert') or rule['record']}`" not in manual]
