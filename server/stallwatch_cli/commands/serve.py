"""``stallwatch serve``"""

import logging
import os
from typing import Annotated

from stallwatch_cli.errors import UserError
from stallwatch_cli.server_options import Config, Text, command, setting
from stallwatch_server.config.errors import SetupError
from stallwatch_server.config.loading import load_settings

app = command()


@app.command()
def serve(
    config: Config = None,
    listen: Annotated[Text, setting("listen", "Default: 127.0.0.1:8642.", "HOST:PORT")] = None,
    data_dir: Annotated[Text, setting("data-dir", "Where its state is kept.", "DIR")] = None,
    database: Annotated[Text, setting("database", "PostgreSQL instead of SQLite.", "URL")] = None,
    database_file: Annotated[Text, setting("database-file", "The same, in a file.", "FILE")] = None,
    public_url: Annotated[Text, setting("public-url", "Where pages link to.", "URL")] = None,
    webhook: Annotated[Text, setting("webhook", "Post every page here.", "URL")] = None,
    webhook_file: Annotated[Text, setting("webhook-file", "The same, in a file.", "FILE")] = None,
    webhook_secret_file: Annotated[
        Text, setting("webhook-secret-file", "Sign the webhook with this secret.", "FILE")
    ] = None,
    notices: Annotated[bool | None, setting("notices", "Post notices to it too.")] = None,
    shadow: Annotated[bool | None, setting("shadow", "Record pages, and send none.")] = None,
    stall_after: Annotated[Text, setting("stall-after", "Page for an idle stall.", "D")] = None,
    busy_after: Annotated[Text, setting("busy-after", "Page for a busy one.", "D")] = None,
    retention: Annotated[Text, setting("retention", "How long history is kept.", "D")] = None,
    munge: Annotated[bool | None, setting("munge", "Accept MUNGE credentials.")] = None,
    report_token_file: Annotated[
        Text, setting("report-token-file", "The token that may report jobs.", "FILE")
    ] = None,
    read_token_file: Annotated[
        Text, setting("read-token-file", "The token that may read them.", "FILE")
    ] = None,
    admin_token_file: Annotated[
        Text, setting("admin-token-file", "The token that may acknowledge and silence.", "FILE")
    ] = None,
    tls_cert: Annotated[Text, setting("tls-cert", "Serve HTTPS with this chain.", "FILE")] = None,
    tls_key: Annotated[Text, setting("tls-key", "Its private key.", "FILE")] = None,
) -> None:
    """Run a central server for many jobs. Flags override variables, which override --config."""
    flags = {name: value for name, value in locals().items() if name != "config"}
    logging.basicConfig(format="%(asctime)s stallwatch: %(message)s", level=logging.WARNING)
    logging.getLogger("stallwatch_server").setLevel(logging.INFO)
    try:
        settings = load_settings(config, os.environ, flags)
        from stallwatch_server.app import central

        central.serve(settings)
    except SetupError as error:
        raise UserError(str(error)) from None
