"""The server that ``stallwatch run`` starts for one job.

It reads one line of JSON from stdin and serves until stdin closes. Then it writes
``{"undelivered": [reasons]}`` to stdout. It ignores the signals that end a job, so that it can
still page for one.
"""

import gc
import json
import os
import signal
import sys


def main() -> None:
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    line = sys.stdin.buffer.readline()
    if not line:
        return
    gc.disable()  # Loading is a good deal quicker without.
    from stallwatch_server.one_job import serve_one_job

    gc.enable()
    undelivered = serve_one_job(json.loads(line))
    try:
        print(json.dumps({"undelivered": undelivered}), flush=True)
    finally:
        os._exit(0)  # The job's user is waiting, and nothing is left to tidy.


if __name__ == "__main__":
    main()
