"""The cells that CI runs against Dynamo's processes, again and again while every core is busy.

    python benchmarks/dynamo_repeats.py [--runs N]

A run raises a false alarm if a cell fails that is not listed as known, or a listed one passes. The exit status is
then 1, and that run's report is on standard error. Needs `harness setup dynamo`.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from harness.process.group import ProcessGroup

SELECTION = "--conformance -n 2 --conformance-target dynamo --conformance-known builtin fixtures/wire"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=10)
    runs, alarms = parser.parse_args().runs, 0
    with ProcessGroup() as children:
        for _ in range(os.cpu_count() or 1):
            children.start([sys.executable, "-c", "while True: pass"])
        for number in range(1, runs + 1):
            started = time.monotonic()
            command = [sys.executable, "-m", "pytest", "-q", *SELECTION.split()]
            result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
            summary = (result.stdout.strip().splitlines() or ["no output"])[-1]
            print(f"run {number}: {time.monotonic() - started:.0f} s, load {os.getloadavg()[0]:.1f}: {summary}")
            sys.stdout.flush()
            if result.returncode:
                alarms += 1
                print(result.stdout, result.stderr, file=sys.stderr)
    print(f"{alarms} of {runs} runs raised a false alarm")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main())
