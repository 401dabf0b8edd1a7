"""Seeded random workloads on our replay, the tests' literal reference and Dynamo's replay.

    python benchmarks/parity.py [--workloads N] [--cell NAME]... [--first-seed N] [--target-python PATH]

The rules are those of the version of Dynamo that is found. Each cell runs until N workloads have been compared request
by request. Dead ends, where Dynamo aborts or hangs and we go on, come on top. The exit status is 1 if anything differs;
the seeds are then on standard error.
"""

import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from seeded import parser_for, tabulate

from harness.errors import TargetError
from harness.replayer.run import simulate
from harness.report.rows import rows
from harness.report.summary import summarize
from harness.rule_sets import EngineType
from harness.targets.base import TargetOptions
from harness.targets.dynamo.replay.offline import DynamoOfflineTarget
from harness.testing.strategies import Topology, seeded_spec
from harness.workload.scenario import load_scenario
from tests.oracles import reference
from tests.oracles.parity import support

CELLS: dict[str, tuple[EngineType, Topology]] = {
    "sglang-aggregated": ("sglang", "aggregated"),
    "sglang-disaggregated": ("sglang", "disaggregated"),
    "vllm-aggregated": ("vllm", "aggregated"),
    "vllm-disaggregated": ("vllm", "disaggregated"),
    "trtllm-aggregated": ("trtllm", "aggregated"),
    "trtllm-disaggregated": ("trtllm", "disaggregated"),
}
CROWD, CROWD_EVERY = 180, 40  # Enough requests to pass the longest queue that `lpm` sorts.
ABORT = "effect-free zero-duration pass"
HANG_S = 0.15  # Only for a hang that the reference predicts. A run that ends takes a few milliseconds.


def compare(spec: dict[str, Any], dynamo: DynamoOfflineTarget, impatient: DynamoOfflineTarget) -> str:
    """The outcome. Raises AssertionError or TargetError on a difference."""
    unlimited = support.without_time_limit(spec)
    try:
        literal = reference.replay(unlimited)
    except reference.Endless:
        return dead_end(unlimited, impatient, "gave no result", ABORT)
    except reference.DeadEnd:
        return dead_end(unlimited, dynamo, ABORT)
    scenario = load_scenario(spec)
    result = simulate(scenario)
    summary, expected = dynamo.report(scenario)
    support.assert_same_rows(support.by_id(rows(result)), support.by_id(expected))
    support.assert_same_summary(summarize(result), summary)
    support.assert_matches_reference(expected, literal if spec == unlimited else reference.replay(spec))
    assert not result.warnings, result.warnings
    return "equal"


def dead_end(spec: dict[str, Any], dynamo: DynamoOfflineTarget, *messages: str) -> str:
    scenario = load_scenario(spec)
    result = simulate(scenario)
    assert len(list(rows(result))) == len(scenario.requests), "we did not end every request"
    try:
        dynamo.report(scenario)
    except TargetError as error:
        if not any(message in str(error) for message in messages):
            raise
        return "dead end"
    raise AssertionError("Dynamo finishes where the reference does not")


def trial(name: str, dynamo: DynamoOfflineTarget, impatient: DynamoOfflineTarget, seed: int) -> Counter[str]:
    spec = seeded_spec(seed, *CELLS[name], max_requests=24 if seed % CROWD_EVERY else CROWD, rules=dynamo.info.rules)
    return Counter([compare(spec, dynamo, impatient)])


def main() -> int:
    parser = parser_for(__doc__, 2000)
    parser.add_argument("--cell", action="append", choices=CELLS, help="run only this cell; may be repeated")
    options = parser.parse_args()
    python = options.target_python
    with (
        DynamoOfflineTarget(TargetOptions(python)) as dynamo,
        DynamoOfflineTarget(TargetOptions(python, HANG_S)) as impatient,
    ):
        try:
            dynamo.report(load_scenario(seeded_spec(0, "vllm", "aggregated", max_requests=1, rules=dynamo.info.rules)))
        except TargetError as error:
            parser.exit(3, f"{error}\n")
        names = options.cell or [name for name, cell in CELLS.items() if cell in support.cells_of(dynamo.info.rules)]
        cells = {name: partial(trial, name, dynamo, impatient) for name in names}
        return tabulate(cells, ("equal", "dead end"), options)


if __name__ == "__main__":
    sys.exit(main())
