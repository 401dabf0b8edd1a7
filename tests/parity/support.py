"""What the comparisons with an oracle share."""

import math
import os
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests import reference

needs_dynamo = pytest.mark.skipif(find_spec("dynamo") is None, reason='needs Dynamo: pip install ".[dynamo]"')

# Engine type, topology and transfer timing mode.
CELLS = [
    ("vllm", "aggregated", None),
    ("trtllm", "aggregated", None),
    ("vllm", "disaggregated", "full_prompt"),
    ("vllm", "disaggregated", "destination_missing"),
    ("sglang", "aggregated", None),
    ("sglang", "disaggregated", "full_prompt"),
    ("sglang", "disaggregated", "destination_missing"),
]
every_cell = pytest.mark.parametrize("cell", CELLS, ids=lambda cell: "-".join(filter(None, cell)))

WALL_CLOCK_KEYS = {"wall_time_ms", "processed_tokens_per_s", "processed_output_tokens_per_s"}
STATISTICS = ("mean_", "min_", "max_", "median_", "p75_", "p90_", "p95_", "p99_", "std_")
SKETCHED = ("_itl_ms", "_output_token_throughput_per_user")


def seeded(examples):
    """The same examples in every run. HARNESS_PARITY_SCALE=50 makes them fifty times as many."""
    return settings(
        max_examples=max(round(examples * float(os.environ.get("HARNESS_PARITY_SCALE", "1"))), 1),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )


def without_time_limit(spec):
    return {key: value for key, value in spec.items() if key != "max_sim_time_ms"}


def dead_ends(spec):
    """Whether Dynamo's rules get stuck, be it behind the time limit. There we differ on purpose."""
    try:
        reference.replay(without_time_limit(spec))
    except reference.DeadEnd:
        return True
    return False


def by_id(rows):
    """Rows without the one key that Dynamo draws at random."""
    return {row["request_id"]: {key: value for key, value in row.items() if key != "uuid"} for row in rows}


def assert_same_rows(actual, expected):
    """Both map ids to rows. Every expected key must be there and equal; we add a few to Dynamo's."""
    assert actual.keys() == expected.keys()
    for request_id, row in expected.items():
        assert {key: actual[request_id][key] for key in row} == row, request_id


def assert_matches_reference(rows, reference):
    def admissions(row):
        return [(entry["pool"], entry["at_ms"], entry["reused_input_tokens"]) for entry in row["admission_history"]]

    assert_same_rows({row["request_id"]: row | {"admission_history": admissions(row)} for row in rows}, reference)


def assert_same_summary(actual, expected):
    """Every key of Dynamo's summary; equal, unless Dynamo itself varies between runs or maths libraries."""
    for key in expected.keys() - WALL_CLOCK_KEYS:
        wanted = expected[key]
        if expected.get("completed_requests") == 0 and key.startswith(STATISTICS):
            # On purpose: Dynamo's zeros for a run that completed nothing would look like a perfect run.
            wanted = None
        elif key.startswith("std_"):
            # A deviation is known no better than the mean that was subtracted, which for nanosecond gaps is 1e9 tok/s.
            wanted = pytest.approx(wanted, rel=1e-9, abs=max(1e-9, 4 * math.ulp(expected["mean" + key[3:]])))
        elif key.startswith("mean_") or key.endswith("_worker_seconds") or key == "gpu_hours":
            wanted = pytest.approx(wanted, rel=1e-9, abs=1e-9)
        elif key.endswith(SKETCHED) and not key.startswith(("min_", "max_")):
            wanted = pytest.approx(wanted, rel=1e-12, abs=0)
        assert actual[key] == wanted, key
