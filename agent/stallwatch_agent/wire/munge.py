"""Proves to a server, through the cluster's MUNGE daemon, which user is calling."""

import os
import subprocess

PAYLOAD = "stallwatch"
"""Keeps a credential that was made for another service from being used here."""


def authorization() -> str:
    """Make a header that is good for one request. A ``ValueError`` says why there is none."""
    command = ["munge", "--string", PAYLOAD]
    if socket := os.environ.get("STALLWATCH_MUNGE_SOCKET"):
        command += ["--socket", socket]
    try:
        made = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError(str(error)) from None
    if made.returncode:
        raise ValueError(made.stderr.strip())
    return f"Munge {made.stdout.strip()}"
