"""``stallwatch serve``"""

import logging
import os

from stallwatch_cli.server_options import Config, with_flags
from stallwatch_server.config.loading import load_settings

FLAGS = {
    "listen": ("Default: 127.0.0.1:8642.", "HOST:PORT"),
    "data_dir": ("Where its state is kept.", "DIR"),
    "database": ("PostgreSQL instead of SQLite.", "URL"),
    "database_file": ("The same, in a file.", "FILE"),
    "public_url": ("Where pages link to.", "URL"),
    "webhook": ("Post every page here.", "URL"),
    "webhook_file": ("The same, in a file.", "FILE"),
    "webhook_secret_file": ("Sign the webhook with this secret.", "FILE"),
    "notices": ("Post notices to it too.", None),
    "shadow": ("Record pages, and send none.", None),
    "stall_after": ("Page for an idle stall.", "D"),
    "busy_after": ("Page for a busy one.", "D"),
    "retention": ("How long history is kept.", "D"),
    "munge": ("Accept MUNGE credentials.", None),
    "report_token_file": ("The token that may report jobs.", "FILE"),
    "read_token_file": ("The token that may read them.", "FILE"),
    "admin_token_file": ("The token that may acknowledge and silence.", "FILE"),
    "tls_cert": ("Serve HTTPS with this chain.", "FILE"),
    "tls_key": ("Its private key.", "FILE"),
}


@with_flags(FLAGS, dict)
def app(flags: dict[str, object], config: Config = None) -> None:
    """Run a central server for many jobs. Flags override variables, which override --config."""
    logging.basicConfig(format="%(asctime)s stallwatch: %(message)s", level=logging.WARNING)
    logging.getLogger("stallwatch_server").setLevel(logging.INFO)
    settings = load_settings(config, os.environ, flags)
    from stallwatch_server.app import central  # A mistake in the settings need not wait for it.

    central.serve(settings)
