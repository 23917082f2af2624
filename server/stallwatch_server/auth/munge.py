"""Asks the cluster's MUNGE daemon which user made a credential."""

import asyncio
import re
import shutil
import subprocess
from pathlib import Path

from stallwatch_agent.wire.munge import PAYLOAD
from stallwatch_server.auth.local_users import user_name
from stallwatch_server.config.errors import Refusal, SetupError

_CREDENTIAL = re.compile(r"MUNGE:[A-Za-z0-9+/=]{1,2048}:")
_ANSWER = re.compile(rb"UID: +[^\n]*\(([0-9]+)\)\n\n(.*)", re.DOTALL)
_SOCKET_ERROR = 6
_AT_ONCE = 4


class Munge:
    def __init__(self, socket: Path | None) -> None:
        program = shutil.which("unmunge")
        if program is None:
            raise SetupError("munge is on, but unmunge is not on PATH: install MUNGE on this host")
        self._command = [program, "--keys", "UID", *(["--socket", str(socket)] if socket else [])]
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def user_of(self, credential: str) -> str:
        """Name its maker. Raises ``ValueError`` if it is forged, expired, used or not for us."""
        if not _CREDENTIAL.fullmatch(credential):
            raise ValueError("that is not a MUNGE credential")
        async with self._turns:
            return await asyncio.to_thread(self._decode, credential)

    def _decode(self, credential: str) -> str:
        try:
            done = subprocess.run(
                self._command, input=credential.encode(), capture_output=True, timeout=10
            )
            if done.returncode == _SOCKET_ERROR:
                raise ConnectionError
        except (OSError, subprocess.TimeoutExpired) as error:
            reason = f"the server cannot reach its MUNGE daemon ({type(error).__name__})"
            raise Refusal(503, reason, {"Retry-After": "5"}) from None
        answer = _ANSWER.match(done.stdout)
        if done.returncode or answer is None:
            raise ValueError("MUNGE refused the credential: it is expired, used or from elsewhere")
        if answer[2] != PAYLOAD.encode():
            raise ValueError(f"the credential should carry the text {PAYLOAD!r}")
        return user_name(int(answer[1]))
