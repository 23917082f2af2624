"""Requests generated from the OpenAPI document, valid and not, get no 5xx and no surprise."""

import subprocess

from tests.support.server import Server, clean_environment
from tests.support.simulation import SimulatedJob
from tests.support.tools import program

CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance"


def test_schemathesis_finds_nothing(tmp_path):
    job = SimulatedJob()
    with Server(tmp_path) as server, job.reporting(server):
        job.deadlock()
        options = {
            "checks": CHECKS,
            "phases": "fuzzing",
            "seed": 1,
            "max-examples": 25,
            "suppress-health-check": "all",
            "request-timeout": 60,
            "exclude-path-regex": "events$",
        }
        done = subprocess.run(
            [program("schemathesis"), "run", f"{server.url}/openapi.json"]
            + [f"--{name}={value}" for name, value in options.items()],
            cwd=tmp_path,
            env=clean_environment(tmp_path),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        assert "Traceback" not in server.log()
