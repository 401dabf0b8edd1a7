"""Small SGLang runs whose results were taken from Dynamo 1.5.1, so that they hold where Dynamo is not installed."""

import pytest

import harness
from tests.builders import FLAT, POLYNOMIAL, aggregated, column


def sglang(rows, pages, rank=None, **options):
    rank = {"backend": "sglang", "num_gpu_blocks": pages, "timing_model": POLYNOMIAL, "sglang": options} | (rank or {})
    return aggregated(rows, **rank)


def admissions(spec):
    """For each request, the time and the reused tokens of each admission."""
    histories = column(spec, "admission_history")
    return [[(round(entry["at_ms"], 6), entry["reused_input_tokens"]) for entry in history] for history in histories]


def first_reuse(spec):
    return [history[0][1] for history in admissions(spec)]


def times(spec, key):
    return [round(time, 6) for time in column(spec, key)]


def test_one_batch_shares_nothing_and_a_full_hit_pays_no_prefill():
    spec = sglang([(0, 10, 3, [1, 2, 3]), (0, 9, 2, [1, 2, 4]), (100, 8, 1, [1, 2])], 64)
    assert admissions(spec) == [[(0, 0)], [(0, 0)], [(100, 8)]]
    assert times(spec, "first_token_ms") == [26.381626, 26.381626, 107.402676]
    assert times(spec, "terminal_time_ms") == [44.594087, 36.378926, 107.402676]


def test_own_chunks_count_as_reuse_and_only_the_first_chunk_is_matched():
    prompt = [1, 2, 3, 4, 5]
    spec = sglang([(0, 20, 2, prompt), (0, 4, 1, [6]), (200, 20, 1, prompt)], 64, chunked_prefill_size=8)
    assert admissions(spec) == [
        [(0, 0), (16.622914, 8), (33.245828, 16)],
        [(33.245828, 0)],
        [(200, 8), (200, 8), (216.622914, 16)],
    ]
    assert column(spec, "reused_input_tokens") == [16, 0, 16]
    assert times(spec, "terminal_time_ms") == [70.443249, 60.445949, 242.987501]


def test_a_retracted_request_waits_and_then_hits_its_own_output():
    spec = sglang([(0, 4, 6, [1]), (0, 4, 6, [2])], 5, clip_max_new_tokens=2)
    assert admissions(spec) == [[(0, 0), (174.030264, 8)], [(0, 0)]]
    assert times(spec, "first_token_ms") == [39.848514, 39.848514]
    assert times(spec, "terminal_time_ms") == [222.088014, 174.030264]
    assert harness.replay(spec).summary["preemptions"] == 1


def test_a_partial_hit_does_not_protect_its_pages():
    rows = [(0, 8, 1, [1, 2]), (100, 8, 1, [3, 4]), (200, 4, 1, [1]), (300, 12, 1, [5, 6, 7]), (400, 4, 1, [1])]
    assert first_reuse(sglang(rows, 6)) == [0, 0, 4, 0, 0]


def test_a_request_that_ends_in_a_pass_without_a_decode_step_has_just_used_its_pages():
    """At 27 ms the long request has no room for a burst. Of the two prompts of that pass, the one that hit is older."""
    rows = [(0, 1, 8, [50]), (15, 1, 0, [30]), (15, 2, 0, [10, 11]), (27, 2, 0, [20, 21]), (27, 2, 0, [10, 11])]
    rank = {"block_size": 1, "timing_model": FLAT, "aic_nextn": 5, "aic_nextn_accept_rates": "0"}
    spec = sglang([*rows, (127, 2, 0, [10, 11])], 11, rank, clip_max_new_tokens=0) | {"trace_block_size": 1}
    assert first_reuse(spec) == [0, 0, 0, 0, 2, 0]


def test_lpm_puts_hits_first_and_twins_last():
    rows = [(0, 64, 1, [1, 2]), *((100, 40, 1, ids) for ids in ([5, 6], [5, 7], [8, 9])), (100, 70, 1, [1, 2, 3])]
    spec = sglang(rows, 64, {"block_size": 16, "max_num_seqs": 1}, schedule_policy="lpm") | {"trace_block_size": 32}
    assert admissions(spec)[1:] == [[(125.904343, 0)], [(150.824264, 32)], [(175.257668, 0)], [(100, 64)]]


@pytest.mark.parametrize(("waiting", "sorted_"), [(128, True), (129, False)])
def test_lpm_leaves_a_long_queue_unsorted(waiting, sorted_):
    rows = [(0, 4, 1, [1]), *((100, 4, 1, [10 + n]) for n in range(waiting - 1)), (100, 4, 1, [1])]
    spec = sglang(rows, 999, {"max_num_seqs": 1}, schedule_policy="lpm")
    assert (column(spec, "first_admit_ms")[-1] == 100) == sorted_


# Random workloads tell these rules from their neighbours in only one run of a thousand.
INSERTS = {
    "stamps the ancestors": sglang(
        [
            (200, 8, 4, [1, 2]),
            (220, 4, 1, [1]),
            (240, 16, 3, [6, 7, 8, 9]),
            (290, 4, 4, [10]),
            (390, 8, 7, [5, 11]),
            (410, 8, 7, [1, 12]),
        ],
        8,
    ),
    "appends to the anchor": sglang(
        [
            (120, 15, 7, [2, 3, 4, 8]),
            (120, 16, 3, [2, 9, 10, 11]),
            (340, 8, 1, [2, 3]),
            (360, 12, 5, [13, 14, 15]),
            (460, 8, 1, [2, 5]),
            (510, 16, 5, [2, 3, 16, 17]),
        ],
        9,
        chunked_prefill_size=8,
    ),
    "appends to an unlocked leaf": sglang(
        [
            (0, 12, 1, [1, 2, 3]),
            (100, 16, 1, [1, 2, 3, 4]),
            (200, 4, 1, [9]),
            (300, 12, 1, [1, 2, 3]),
            (400, 12, 1, [20, 21, 22]),
            (600, 4, 1, [9]),
        ],
        7,
        chunked_prefill_size=8,
    ),
}


@pytest.mark.parametrize("capture", [{}, {"tokens": True, "blocks": True}], ids=["fast-forwards", "single passes"])
@pytest.mark.parametrize("spec", INSERTS.values(), ids=INSERTS)
def test_an_insert_decides_what_is_evicted(spec, capture):
    assert first_reuse(spec | {"capture": capture})[-1] == 4


def test_blocks_are_announced_although_caching_is_off():
    spec = sglang([(0, 8, 1, [1, 2]), (100, 8, 1, [1, 2])], 16, {"enable_prefix_caching": False})
    events = harness.replay(spec | {"capture": {"blocks": True}}).log.events
    assert first_reuse(spec) == [0, 0]
    assert [event["request"] for event in events if event["kind"] == "kv_stored"] == ["r0", "r1"]
