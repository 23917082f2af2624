"""Peak memory of ``stallwatch explain`` on 1 GB, against the same kind of log at 10 MB."""

import argparse
import json
import os
import subprocess
import sys

from tests.logs.samples import NOISE, RANK_2_AT_FAULT, UNEVEN, warning
from tests.support.tools import STALLWATCH

MEGABYTE = 10**6
TARGET = 1.2
UNITS = {
    "training output": NOISE * 1000,
    "one endless line": "x" * 65536,
    "a warning every megabyte": NOISE * 14000 + warning(UNEVEN),
}


def measure(unit, megabytes):
    """Peak memory in MB, and CPU seconds. The stall comes last, so all must be read."""
    command = [STALLWATCH, "explain", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        data = unit.encode()
        for _ in range(megabytes * MEGABYTE // len(data)):
            process.stdin.write(data)
        process.stdin.write(("\n" + RANK_2_AT_FAULT["nccl"]).encode())
        process.stdin.close()
        incident = json.load(process.stdout)["incidents"][0]
        usage = os.wait4(process.pid, 0)[2]
    if (incident["kind"], incident["ranks"]) != ("blocked", [2]):
        sys.exit(f"wrong verdict: {incident}")
    return usage.ru_maxrss * 1024 / MEGABYTE, usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    size = parser.parse_args().megabytes
    worst = 0
    for name, unit in UNITS.items():
        small, _ = measure(unit, 10)
        large, seconds = measure(unit, size)
        worst = max(worst, large / small)
        print(
            f"{name}: {large:.0f} MB for {size} MB, {small:.0f} MB for 10 MB, ratio "
            f"{large / small:.2f} (target {TARGET}); {size / seconds:.0f} MB per CPU second",
            flush=True,
        )
    sys.exit(worst > TARGET)


if __name__ == "__main__":
    main()
