"""Runs SLURM's commands."""

import os
import subprocess


class SlurmError(Exception):
    pass


def call(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        said = os.fsdecode(getattr(error, "stderr", None) or b"").strip()
        raise SlurmError(said or str(error)) from None
    return os.fsdecode(done.stdout).strip()


def hosts_in(host_list: str) -> list[str]:
    """Spell out a list such as ``node[1-4]``."""
    is_empty = host_list in ("", "(null)")
    return [] if is_empty else call("scontrol", "show", "hostnames", host_list).split()
