"""The ``stallwatch`` command. Every name in this package is private."""

import sys


def main() -> None:
    # This much runs on any Python and platform that the package installs on.
    if not sys.platform.startswith("linux"):
        sys.exit("stallwatch runs on Linux only, since it reads /proc and shared memory.")
    if sys.version_info < (3, 11):
        sys.exit(
            "The stallwatch command needs Python 3.11 or later; install it there, "
            "and the job itself can stay on this Python."
        )
    from stallwatch_cli.app import run_command_line

    run_command_line()
