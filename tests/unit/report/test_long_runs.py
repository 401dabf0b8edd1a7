"""A worker's timeline is counted and dropped as a run goes, which must change no figure."""

import pickle
import tracemalloc
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

import harness
from harness.replayer.run import simulate
from harness.report.summary import summarize
from harness.workload.scenario import load_scenario
from tests.builders import POLYNOMIAL, aggregated

RANK = {"block_size": 64, "num_gpu_blocks": 4096, "timing_model": POLYNOMIAL}


def overlapping(count, gap_ms, **rank):
    return aggregated([(number * gap_ms, 100 + number, 3000 + number) for number in range(count)], **RANK | rank)


@pytest.mark.parametrize("rank", [{"rules": "vllm-0.36"}, {"backend": "sglang", "rules": "sglang-1.0"}], ids=str)
def test_the_gaps_of_a_long_run_are_those_between_its_tokens(rank):
    spec = overlapping(9, 15_000, **rank)
    times = defaultdict(list)
    for event in simulate(load_scenario(spec | {"capture": {"tokens": True}}), log=True).log.events:
        if event["kind"] == "token":
            times[event["request"]].append(event["t_ms"])
    # More passes than are counted at a time.
    assert len({time for own in times.values() for time in own}) > 20_000
    gaps = np.array([later - earlier for own in times.values() for earlier, later in pairwise(own)])
    apart, queued = (summarize(simulate(load_scenario(spec), log=log)) for log in (False, True))
    assert (apart["min_itl_ms"], apart["max_itl_ms"]) == (gaps.min(), gaps.max())
    assert (apart["mean_itl_ms"], apart["std_itl_ms"]) == pytest.approx((gaps.mean(), gaps.std()), rel=1e-9)
    assert apart["p99_itl_ms"] == pytest.approx(np.percentile(gaps, 99), rel=0.002)
    assert apart["mean_output_token_throughput_per_user"] == pytest.approx((1000 / gaps).mean(), rel=1e-9)
    assert all(apart[key] == queued[key] for key in apart if "itl" in key)


def test_memory_does_not_follow_the_passes():
    scenario = load_scenario(overlapping(400, 30_000))
    tracemalloc.start()
    try:
        passes = sum(record.output_length for record in simulate(scenario).records)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * passes


def test_a_finished_run_can_be_sent_to_another_process():
    replay = harness.replay(overlapping(3, 100))
    copy = pickle.loads(pickle.dumps(replay))
    assert (copy.summary, list(copy.rows())) == (replay.summary, list(replay.rows()))
