"""What `harness hunt` finds, and how soon. Run it from the repository's root, as `python -m benchmarks.hunt PART`.

dynamo  whether the first failure against dynamo-offline is the decode deadlock, for each seed
faulty  how many of the targets in tests/oracles/faulty are found
honest  that nothing is found against the same replayer without a bug
"""

import argparse
import os
import statistics
import sys
import time
from dataclasses import dataclass
from fnmatch import fnmatchcase
from unittest.mock import patch

from harness.conformance.cases import load_cells
from harness.conformance.layout import cases_in
from harness.tools.hunt.oracle import Comparison, abnormal_outcomes, open_oracle
from harness.tools.hunt.reporting import coverage
from harness.tools.hunt.search import Plan, Tally, search
from harness.tools.hunt.shrinking import Shrunk, shrink
from harness.util.package_data import built_in
from harness.workload.scenario import load_scenario
from tests.integration.hunt.support import REGISTRY, registered
from tests.oracles.faulty import FAULTY


@dataclass(frozen=True)
class Run:
    plan: Plan
    tally: Tally
    shrunk: Shrunk | None
    wall_s: float
    cpu_s: float

    @property
    def requests(self) -> int:
        return len(self.shrunk.failure.spec["requests"]) if self.shrunk else 0

    def __str__(self) -> str:
        rule = self.shrunk.failure.finding.rule if self.shrunk else "nothing"
        cut = " (cut short)" if self.shrunk and not self.shrunk.finished else ""
        return f"{rule} | {self.tally.judged} | {self.requests}{cut} | {self.wall_s:.1f} | {self.cpu_s:.1f}"


def hunt(target: str, seed: int, seconds: float, rules: str | None = None) -> Run:
    started, used = time.time(), sum(os.times()[:4])
    plan, tally = search(Plan(Comparison(target), seed, rules=rules), started + seconds)
    shrunk = None
    if tally.failure:
        with open_oracle(plan.comparison) as oracle:
            shrunk = shrink(tally.failure, oracle, started + seconds)
    return Run(plan, tally, shrunk, time.time() - started, sum(os.times()[:4]) - used)


def heading(first: str) -> None:
    print(f"| {first} | found | specs before | requests | wall s | CPU s |\n|{'---|' * 6}", flush=True)


def dynamo(seeds: list[int], seconds: float) -> bool:
    heading("seed")
    met = True
    for seed in seeds:
        run = hunt("dynamo-offline", seed, seconds)
        scenario = run.shrunk and load_scenario(run.shrunk.failure.spec)
        cause = sorted(abnormal_outcomes(scenario)) if scenario else []
        engine = scenario.spec.pools[0].rank.backend if scenario else ""
        print(f"| {seed} | {' '.join([engine, *cause])}: {run} |", flush=True)
        met &= cause == ["decode deadlock"] and run.requests <= 3
    return met


def faulty(seeds: list[int], seconds: float) -> bool:
    heading("target")
    runs = []
    cells = [cell for path in cases_in(built_in("fixtures")) for cell in load_cells(path)]
    for seed in seeds:
        for name, target in FAULTY.items():
            # A bug is planted in the code of one rule set: that of the cells which catch it.
            rules = next(cell.rules for cell in cells if fnmatchcase(cell.id, target.cells))
            runs.append(hunt(name, seed, seconds, rules))
            print(f"| {name} | {runs[-1]} |", flush=True)
    found = [run for run in runs if run.shrunk]
    print(f"\nFound {len(found)} of {len(runs)}.")
    for figure in ("wall_s", "cpu_s", "requests"):
        values = [getattr(run, figure) for run in found] or [0]
        print(f"{figure}: median {statistics.median(values):.1f}, most {max(values):.1f}")
    return len(found) >= 0.9 * len(runs)


def honest(seeds: list[int], seconds: float) -> bool:
    runs = [hunt("honest", seed, seconds) for seed in seeds]
    for run in runs:
        print(run.shrunk.failure if run.shrunk else coverage(run.plan, run.tally, run.wall_s))
        print(f"{run.cpu_s:.0f} CPU s")
    return all(run.tally.judged and not run.shrunk for run in runs)


def main() -> int:
    parts = {"dynamo": dynamo, "faulty": faulty, "honest": honest}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--max-seconds", type=float, help="for each hunt (default: 60, and 300 for honest)")
    options = parser.parse_args()
    with patch.dict(REGISTRY, registered()):
        met = parts[options.part](options.seeds, options.max_seconds or (300 if options.part == "honest" else 60))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
