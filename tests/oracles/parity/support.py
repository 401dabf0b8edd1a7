"""What the comparisons with an oracle share."""

import math
import os
from functools import partial
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, Phase, settings

from harness.rule_sets import rows_of
from harness.targets.dynamo.quirks import QUIRKS
from harness.targets.dynamo.replay.trace import Translation
from harness.targets.registry import own_rules
from tests import builders
from tests.builders import DYNAMO, DYNAMO_1_6
from tests.oracles import reference

needs_dynamo = pytest.mark.skipif(
    find_spec("dynamo") is None or own_rules("dynamo-offline", python=None)["vllm"] != DYNAMO_1_6,
    reason='needs Dynamo 1.6: pip install ".[dynamo]"',
)
aggregated = partial(builders.aggregated, rules=DYNAMO_1_6)
disaggregated = partial(builders.disaggregated, rules=DYNAMO_1_6)


def cells_of(rules):
    """Each engine type of a rule set, with each topology that it has."""
    rows = rows_of(rules)
    return [(row.engine_type, "aggregated") for row in rows] + [
        (row.engine_type, "disaggregated") for row in rows if row.handoff
    ]


# Engine type, topology and transfer timing mode.
CELLS = [
    ("vllm", "aggregated", None),
    ("trtllm", "aggregated", None),
    ("vllm", "disaggregated", "full_prompt"),
    ("vllm", "disaggregated", "destination_missing"),
    ("trtllm", "disaggregated", None),
    ("sglang", "aggregated", None),
    ("sglang", "disaggregated", "full_prompt"),
    ("sglang", "disaggregated", "destination_missing"),
]


def _name(value):
    return value if isinstance(value, str) else "-".join(filter(None, value))


every_cell = pytest.mark.parametrize("cell", CELLS, ids=_name)
every_version_and_cell = pytest.mark.parametrize(
    ("rules", "cell"),
    [(rules, cell) for rules in (DYNAMO_1_6, DYNAMO) for cell in CELLS if cell[:2] in cells_of(rules)],
    ids=_name,
)

WALL_CLOCK_KEYS = {"wall_time_ms", "processed_tokens_per_s", "processed_output_tokens_per_s"}
_CONSTANT = {"kv_eviction_policy": "lru", "power_w": None, "power_coverage": None}
STATISTICS = ("mean_", "min_", "max_", "median_", "p75_", "p90_", "p95_", "p99_", "std_")
PERCENTILES = STATISTICS[3:-1]
SKETCHED = ("_itl_ms", "_output_token_throughput_per_user")


def seeded(examples):
    """The same examples in every run. HARNESS_PARITY_SCALE=50 makes them fifty times as many."""
    return settings(
        max_examples=max(round(examples * float(os.environ.get("HARNESS_PARITY_SCALE", "1"))), 1),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def quirks_of(scenario):
    """Those of the version of Dynamo whose rules the scenario names."""
    rank = scenario.spec.pools[0].rank
    return QUIRKS[rank.rules, rank.backend]


def translated(scenario):
    return Translation(scenario, quirks_of(scenario))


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


def within_range(summary):
    """With each percentile between its least and its greatest sample. Dynamo's sketch lets them stray by 0.1%."""
    return summary | {
        key: sorted((summary["min" + name], summary[key], summary["max" + name]), key=float)[1]
        for name in SKETCHED
        for key in (percentile[:-1] + name for percentile in PERCENTILES)
        if summary.get(key) is not None
    }


def _as_we_report(theirs):
    """Dynamo's summary, with the differences that docs/evidence.md lists. Its own figures say where they apply."""
    counts = {
        "ttft_ms": "ttft",
        "e2e_latency_ms": "e2e_latency",
        "ttst_ms": "tpot",
        "tpot_ms": "tpot",
        "itl_ms": "tpot",
    }
    empty = [name for name, count in counts.items() if not theirs[f"num_{count}_samples"]]
    empty += ["output_token_throughput_per_user"] * (not theirs["max_itl_ms"])
    unknown = [statistic + name for name in empty for statistic in STATISTICS]
    if not theirs["total_input_tokens"]:
        unknown += ["prefix_cache_reused_ratio", "first_admission_prefix_cache_reused_ratio"]
    assert not any(theirs[key] for key in unknown)
    if not theirs["duration_ms"]:
        unknown += [key for key in theirs if key.endswith(("_rps", "_tok_s")) and theirs[key]]
    # Dynamo's other figure follows from the rows' `admission_history`, which is compared too.
    reuse = {"prefix_cache_reused_ratio": theirs["first_admission_prefix_cache_reused_ratio"]}
    return within_range(theirs) | reuse | dict.fromkeys(unknown)


def assert_matches_dynamos_goodput(actual, theirs, rows, sla):
    """Dynamo's goodput, less those of its own rows that were cut short and that it counts."""

    def counts(row):
        if row["ttft_ms"] is None:
            return row["terminal_time_ms"] - row["arrival_time_ms"] <= (sla.e2e_ms or -1)
        gap = (row["e2e_latency_ms"] - row["ttft_ms"]) / max(row["output_length"] - 1, 1)
        bounds = ((row["ttft_ms"], sla.ttft_ms), (gap, sla.itl_ms), (row["e2e_latency_ms"], sla.e2e_ms))
        return all(bound is None or value <= bound for value, bound in bounds)

    if "goodput_completed_requests" in theirs:
        completed = [row for row in rows if row["terminal_status"] == "completed"]
        short = [row for row in completed if row["output_length"] < row["requested_output_length"] and counts(row)]
        assert actual["goodput_completed_requests"] == theirs["goodput_completed_requests"] - len(short)
        if seconds := theirs["duration_ms"] / 1000:
            tokens = theirs["goodput_output_throughput_tok_s"] * seconds - sum(row["output_length"] for row in short)
            assert actual["goodput_output_throughput_tok_s"] * seconds == pytest.approx(tokens, abs=1e-6)


def assert_same_summary(actual, expected):
    """Every key of Dynamo's summary; equal, unless Dynamo itself varies between runs or maths libraries."""
    left_out = set(WALL_CLOCK_KEYS)
    # We model no power, which Dynamo leaves null without a GPU's tables, and `summarize` gives only numbers.
    assert all(expected.get(key, value) == value for key, value in _CONSTANT.items())
    left_out |= _CONSTANT.keys()
    if "report_version" in actual and "report_version" not in expected and "num_ttft_samples" in expected:
        expected = _as_we_report(expected)
        if actual["cut_short_requests"] and (good := expected.get("goodput_completed_requests")):
            # Which of those Dynamo counts takes its rows: see `assert_matches_dynamos_goodput`.
            assert 0 <= good - actual["goodput_completed_requests"] <= actual["cut_short_requests"]
            if good != actual["goodput_completed_requests"]:
                left_out |= {key for key in expected if key.startswith("goodput_")}
    for key in expected.keys() - left_out:
        wanted = expected[key]
        if wanted is None:
            pass
        elif key.startswith("std_"):
            # A deviation is known no better than the mean that was subtracted, which for nanosecond gaps is 1e9 tok/s.
            wanted = pytest.approx(wanted, rel=1e-9, abs=max(1e-9, 4 * math.ulp(expected["mean" + key[3:]])))
        elif key.startswith("mean_") or key.endswith("_worker_seconds") or key == "gpu_hours":
            wanted = pytest.approx(wanted, rel=1e-9, abs=1e-9)
        elif key.endswith(SKETCHED) and not key.startswith(("min_", "max_")):
            wanted = pytest.approx(wanted, rel=1e-12, abs=0)
        assert actual[key] == wanted, key
