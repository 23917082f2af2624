"""``stallwatch serve``"""

import logging
import os

from stallwatch_cli.server_options import Config, with_flags
from stallwatch_server.config.loading import load_settings, setting_flags


@with_flags(setting_flags(), dict)
def app(flags: dict[str, object], config: Config = None) -> None:
    """Run a central server for many jobs. Flags override variables, which override --config."""
    logging.basicConfig(format="%(asctime)s stallwatch: %(message)s", level=logging.WARNING)
    logging.getLogger("stallwatch_server").setLevel(logging.INFO)
    settings = load_settings(config, os.environ, flags)
    from stallwatch_server.app import central  # A mistake in the settings need not wait for it.

    central.serve(settings)
