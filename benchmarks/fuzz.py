"""Give every reader damaged copies of our samples, under a 2 GB memory cap, and list each traceback or hang.

python -m benchmarks.fuzz --seeds 2000
"""

import argparse
import resource
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests.integration.robustness.fuzzing import READERS, is_taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", default=list(READERS), help=", ".join(READERS))
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    places = set()
    for reader in options.readers:
        outcomes = Counter()
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    outcomes["taken" if is_taken(reader, seed, Path(folder)) else "refused"] += 1
                except AssertionError as error:
                    outcomes["failed"] += 1
                    frames = traceback.extract_tb(error.__cause__.__traceback__)
                    ours = [frame for frame in frames if "/harness/" in frame.filename] or frames
                    if (place := f"{ours[-1].filename}:{ours[-1].lineno}") not in places:
                        places.add(place)
                        print(f"{error}\n  {place}: {ours[-1].line}", flush=True)
        print(f"{reader}: {dict(outcomes)}", flush=True)
    sys.exit(bool(places))


if __name__ == "__main__":
    main()
