"""Runs the named benchmarks, or all of them, which takes hours."""

import subprocess
import sys
from pathlib import Path


def main():
    modules = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    known = [path.stem for path in modules if '__name__ == "__main__"' in path.read_text()]
    if unknown := set(sys.argv[1:]).difference(known):
        sys.exit(f"there is no benchmark {unknown.pop()}; there are: {', '.join(known)}")
    failed = []
    for name in sys.argv[1:] or known:
        print(f"\n== {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"]).returncode:
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
