"""How small Hypothesis makes the specs that show a planted bug, and how many runs that takes.

python benchmarks/shrinking.py [SEEDS]
"""

import sys
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from hypothesis import HealthCheck, Phase, given, seed, settings

from harness.checks import check
from harness.testing import specs
from harness.workload.scenario import load_scenario
from tests.oracles.faulty import FAULTY

BUGS = {
    "one-token-too-many": ("vllm", "aggregated"),
    "request-lost-behind-another": ("vllm", "aggregated"),
    "one-slot-too-many": ("sglang", "aggregated"),
    "token-resent-after-preemption": ("vllm", "aggregated"),
    "preemption-not-reported": ("vllm", "disaggregated"),
}


def shrink(name: str, number: int) -> tuple[int, int, int] | None:
    """Return the requests and the tokens of the smallest failing spec, and the runs after the first failure."""
    bug, runs, failing = FAULTY[name], [], []

    @seed(number)
    @settings(
        max_examples=200,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(specs(*BUGS[name], rules="dynamo-1.5", fits_alone=True))
    def holds(spec):
        runs.append(bool(failing))
        if any(f.rule == bug.rule for f in check(bug.run(load_scenario(spec).capturing(tokens=True))).findings):
            failing.append(spec["requests"])
            raise AssertionError

    try:
        holds()
    except AssertionError:
        return len(failing[-1]), sum(row["input_tokens"] + row["output_tokens"] for row in failing[-1]), sum(runs)
    return None


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if sys.argv[1:] else 5
    print("| bug | found | requests | tokens | runs to shrink |\n|---|---|---|---|---|")
    for name in BUGS:
        found = [result for number in range(seeds) if (result := shrink(name, number))]
        columns = (f"{median(values):g} (at most {max(values)})" for values in zip(*found, strict=True))
        print(f"| `{name}` | {len(found)} of {seeds} | {' | '.join(columns)} |", flush=True)
