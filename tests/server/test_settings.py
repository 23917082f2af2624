"""Settings from the file, variables and flags, and what is said of wrong ones."""

import re
import socket

import pytest

from stallwatch_server.config.errors import SetupError
from stallwatch_server.config.loading import load_settings
from stallwatch_server.config.settings import Limits, ServerSettings
from stallwatch_server.metrics import scrape as metrics
from stallwatch_server.paging.registry import TYPES, make_receivers, receiver_class
from tests.support.server import Server, command
from tests.support.tools import ROOT

TOKEN = "0123456789abcdef-secret"


def load(tmp_path, text="", environ=None, **flags):
    config = tmp_path / "site.toml"
    config.write_bytes(text if isinstance(text, bytes) else text.encode())
    settings = load_settings(config, environ or {}, flags)
    make_receivers(settings)
    return settings


def test_flags_override_variables_which_override_the_file(tmp_path):
    text = 'stall_after = "5m"\nbusy_after = 90\nretention = "7d"'
    environ = {"STALLWATCH_BUSY_AFTER": "1h", "STALLWATCH_RETENTION": "1d"}
    settings = load(tmp_path, text, environ, retention="90s", stall_after=None)
    assert (settings.stall_after, settings.busy_after, settings.retention) == (300, 3600, 90)


def test_secrets_come_from_files_beside_the_settings(tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n")
    text = 'read_token_file = "token"\n[receivers.duty]\ntype="pagerduty"\nrouting_key_file="token"'
    settings = load(tmp_path, text)
    assert settings.read_token.get_secret_value() == TOKEN
    assert make_receivers(settings)["duty"].routing_key.get_secret_value() == TOKEN
    assert TOKEN not in repr(settings)


def test_a_file_saved_on_windows(tmp_path):
    assert load(tmp_path, "# é\r\nshadow = true\r\n".encode("utf-8-sig")).shadow


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("stal_after = 5", "no setting stal_after. Did you mean stall_after?"),
        ("stall-after = 5", "Did you mean stall_after?"),
        ('stall_after = "soon"', "stall_after: 'soon' is not a duration"),
        ("[limits]\njob = 5", "limits.job. Did you mean jobs?"),
        ("[limits]\njobs = 0", "limits.jobs: should be greater than 0"),
        ("[limits]\nshadow = true", "It belongs above the first [table]"),
        ('[receivers.a]\ntype = "slak"', "Did you mean slack?"),
        ('[receivers.a]\ntype = "slack"', "receivers.a.url: is missing"),
        (f'[receivers.a]\ntype = "slack"\nurl = "{TOKEN}"', "receivers.a.url: should be an add"),
        ('[receivers.a]\ntype = "slack"\nurl = "http://a"\nkinds = "stragler"', "mean straggler?"),
        (f'read_token = "{TOKEN} "', "read_token: should be 16 to 512 characters"),
        (f'read_token = "{TOKEN}"\nadmin_token = "{TOKEN}"', "two tokens are equal"),
        (f"read_token = {TOKEN}", "is not valid TOML"),
        ('read_token_file = "nowhere"', "read_token_file: cannot read"),
        (f'webhook_secret = "{TOKEN}"', "webhook_secret: should be whsec_"),
        ('tls_cert = "a"', "tls_cert and tls_key go together"),
        ("receivers = 5", "receivers: should be a valid dictionary"),
        ('config = "other.toml"', "there is no setting config"),
        ('[receivers.a]\ntype = "slack"\nulr = "a"', "receivers.a.ulr. Did you mean url?"),
        ('[receivers.a]\ntype = "slack"\nurl = "http://a"\nca_file = "b"', "a.ca_file: No such"),
        ('listen = "8642"', "listen: should be HOST:PORT"),
    ],
)
def test_a_mistake_names_the_key_and_no_secret(tmp_path, text, complaint):
    with pytest.raises(SetupError) as caught:
        load(tmp_path, text)
    assert complaint in str(caught.value)
    assert TOKEN not in str(caught.value)


def test_a_mistake_names_where_it_was_made(tmp_path, caplog):
    with pytest.raises(SetupError, match=r"^STALLWATCH_RETENTION: "):
        load(tmp_path, environ={"STALLWATCH_RETENTION": "long"})
    with pytest.raises(SetupError, match=r"^--public-url: "):
        load(tmp_path, public_url="monitor")
    load(tmp_path, environ={"STALLWATCH_RETENSION": "1d", "STALLWATCH_TOKEN_FILE": "mine"})
    [warning] = caplog.messages
    assert "Did you mean STALLWATCH_RETENTION?" in warning


def test_a_server_that_cannot_start_says_why(tmp_path):
    def complaint(*arguments, listen="127.0.0.1:0"):
        done = command(tmp_path, "serve", "--listen", listen, *arguments)
        assert done.returncode == 2
        return done.stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in complaint(listen=f"127.0.0.1:{taken.getsockname()[1]}")
    assert "cannot use tls_cert" in complaint("--tls-cert", "none", "--tls-key", "none")
    assert "should be postgresql://" in complaint("--database", "mysql://db/stallwatch")
    with Server(tmp_path) as server:
        assert "another server uses" in complaint("--data-dir", "data")
        server.process.terminate()
        assert server.process.wait(120) == 0


def test_the_manual_lists_every_setting():
    manual = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("settings", "limits"))
    for model in (ServerSettings, Limits, *map(receiver_class, TYPES)):
        keys = model.model_fields.keys() - {"config"}
        assert [key for key in keys if f"`{key}`" not in manual] == []


def test_the_manuals_examples_are_valid(tmp_path):
    pages = [ROOT / "docs" / f"{page}.md" for page in ("serve", "paging", "access", "limits")]
    examples = re.findall(r"```toml\n(.*?)```", "".join(page.read_text() for page in pages), re.S)
    assert examples
    for example in examples:
        for number, name in enumerate(re.findall(r'_file = "(.*?)"', example)):
            is_address = name.endswith("url")
            (tmp_path / name).write_text("https://a" if is_address else f"whsec_{number:032}")
        load(tmp_path, example)


def test_the_manual_lists_every_metric():
    listed = re.findall(r"^\| `stallwatch_(\w+)`", (ROOT / "docs/metrics.md").read_text(), re.M)
    assert sorted(listed) == sorted(metrics._HELP)
