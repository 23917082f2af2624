"""The server that ``stallwatch run`` starts for one job.

It reads its settings from stdin, as one line of JSON. It answers each further line,
``{"is_leaving": bool}``, with ``{"undelivered": [reasons], "is_retrying": bool}`` on stdout. It
ignores the signals that end a job, so that it can still page for one, and outlives ``run`` for as
long as the job or a page needs it.
"""

import signal
import sys


def main() -> None:
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if line := sys.stdin.buffer.readline():
        from stallwatch_server.app.one_job import serve_one_job  # Slow, so after the signals.

        serve_one_job(line)


if __name__ == "__main__":
    main()
