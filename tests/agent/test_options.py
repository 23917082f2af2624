"""The table of options."""

import pytest

from stallwatch._node import JOB_SETTINGS
from stallwatch_agent.errors import UserError
from stallwatch_agent.options import Address, RunOptions, SidecarOptions, entries, variable_for
from stallwatch_agent.sidecar.settings import read_settings
from stallwatch_cli.options import load_options
from stallwatch_cli.running.plan import make_plan, without_secrets


def test_a_job_without_run_can_choose_every_option_of_a_sidecar_but_its_server():
    missing = {name for name in entries(SidecarOptions) if variable_for(name) not in JOB_SETTINGS}
    assert missing == entries(Address).keys()


def test_no_secret_is_passed_on_to_the_ranks():
    secrets = [name for name, option in entries(RunOptions).items() if option.is_secret]
    assert len(secrets) == 3
    assert without_secrets({variable_for(name): "x" for name in secrets}) == {}


def test_flags_reach_the_sidecar_and_the_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = {"act_after": "5m", "imbalance": "20%", "grace": "3", "log_file": "log", "save": "out"}
    variables = make_plan(["true"], flags).variables
    assert "STALLWATCH_SAVE" not in variables
    settings = read_settings({"STALLWATCH_JOB_ID": "job", **variables})
    assert (settings.job.options.act_after, settings.job.options.imbalance) == (300, 0.2)
    assert (settings.options.grace, variables["STALLWATCH_LOG_FILE"]) == (3, str(tmp_path / "log"))


def test_a_share_beyond_what_the_server_takes_is_named():
    with pytest.raises(UserError, match=r"--straggler-cost: .* <= 1"):
        read_settings({"STALLWATCH_JOB_ID": "job", "STALLWATCH_STRAGGLER_COST": "25"})


def test_a_secret_is_read_from_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    options = load_options(RunOptions, {"token_file": str(tmp_path / "token")})
    assert options.token == "secret"
    assert "secret" not in repr(options)
