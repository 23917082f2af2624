"""Records the script's end before Python joins its threads, which precedes all atexit handlers."""

from stallwatch import _ending

HOOK = _ending.HOOK


def install(threading: object) -> None:
    HOOK.wrap(threading, "_shutdown", lambda _: _ending.script_ended())
