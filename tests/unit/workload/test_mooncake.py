import json
import random
from itertools import accumulate

import pytest

from harness.errors import UnsupportedError
from harness.util import text
from harness.workload.formats import mooncake
from harness.workload.scenario import load_scenario
from tests.unit.spec.support import refusal


def row(**keys):
    keys = {"timestamp": 0, "input_length": 8, "output_length": 2, "hash_ids": [1]} | keys
    return json.dumps({key: value for key, value in keys.items() if value is not ...})


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(*lines):
        (tmp_path / "t.jsonl").write_text("\n".join(lines) + "\n")
        return "t.jsonl"

    return write


def chat(scale=1, start=0):
    """A hundred requests, some three a second, with 512-token blocks."""
    dice = random.Random(1)
    times = accumulate(dice.randrange(600) for _ in range(100))
    shapes = [(time, dice.randrange(1, 4000)) for time in times]
    return [row(timestamp=start + t * scale, input_length=n, hash_ids=list(range(-(-n // 512)))) for t, n in shapes]


def test_rows_keep_file_order_and_are_shifted_then_sped_up(trace):
    other = '{"created_time": -10, "input_tokens": 3, "output_tokens": 0, "hash_ids": [18446744073709551615]}'
    scenario = load_scenario(trace(row(timestamp=20), " ", other, row(input_length=None)), arrival_speedup_ratio=4)
    requests = scenario.requests
    assert [(r.index, r.id, r.arrival_ms, r.input_length, r.output_length, [*r.hash_ids]) for r in requests] == [
        (0, "request_1", 7.5, 8, 2, [1]),
        (1, "request_2", 0.0, 3, 0, [2**64 - 1]),
        (2, "request_3", 2.5, 512, 2, [1]),
    ]
    assert not scenario.warnings


def test_long_decimals_and_epoch_nanoseconds_are_exact(trace):
    assert load_scenario(trace(row(), row(timestamp=9177.761004041995))).requests[1].arrival_ms == 9177.761004041995
    path = trace(row(timestamp=1_700_000_000_000_000_001), row(timestamp=1_700_000_000_000_000_004))
    assert load_scenario(path, trace_time_unit="ns").requests[1].arrival_ms == 3e-6


def test_whole_numbers_may_have_a_point(trace):
    requests = load_scenario(trace(row(), row(timestamp=0.5, input_length=9.0, hash_ids=[3.0]), row())).requests
    assert repr([(r.arrival_ms, r.input_length, [*r.hash_ids]) for r in requests]) == (
        "[(0.0, 8, [1]), (0.5, 9, [3]), (0.0, 8, [1])]"
    )


def test_optional_keys(trace):
    first = row(request_id="a:b", output_token_ids=[4, 5], priority=-1, policy_class="x", session_id="s", delay_ms=0)
    one, two, _ = load_scenario(trace(first, row(session_id=""), row(session_id=""))).requests
    assert (one.id, one.output_token_ids, one.metadata) == ("a:b", [4, 5], {"priority": -1, "policy_class": "x"})
    assert (one.session_id, two.id, two.metadata) == (None, "request_2", None)


def test_repeated_request_ids_give_way_to_row_numbers(trace):
    scenario = load_scenario(trace(row(request_id="a"), row(request_id="a")))
    assert [request.id for request in scenario.requests] == ["request_1", "request_2"]
    assert "ids repeat" in scenario.warnings[0]


def test_concurrency_mode_needs_no_times_and_names_sessions(trace):
    requests = load_scenario(trace(row(timestamp=9), row(timestamp=..., session_id="s")), replay_concurrency=1).requests
    assert [(r.arrival_ms, r.session_id, r.turn_index) for r in requests] == [(0.0, "request_1", 0), (0.0, "s", 0)]


def test_rows_past_max_requests_are_not_read(trace):
    scenario = load_scenario(trace(row(), "", row(), "{cut"), max_requests=2)
    assert len(scenario.requests) == 2
    assert scenario.origin.endswith("cut at 2 by --max-requests")
    assert "cut" not in load_scenario(trace(row(), row()), max_requests=2).origin


@pytest.mark.parametrize(
    ("flags", "first", "last"),
    [({"max_requests": 2}, 1, 2), ({"trace_start_seconds": 0.5, "trace_duration_seconds": 0.2}, 6, 7)],
)
def test_a_part_may_be_taken_from_a_file_too_large_to_hold(trace, monkeypatch, flags, first, last):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 100)
    monkeypatch.setattr(mooncake, "_ROWS_A_SCAN", 3)
    path = trace(*(row(timestamp=100 * n, request_id="") for n in range(10)))
    found = [(r.id, r.arrival_ms) for r in load_scenario(path, **flags).requests]
    assert found == [(f"request_{first}", 0), (f"request_{last}", 100)]
    assert "too large to read whole" in str(refusal(path))


def test_a_blank_line_moves_only_the_session_name_that_dynamo_takes_from_the_line(trace):
    requests = load_scenario(trace(row(), "", row()), replay_concurrency=1).requests
    assert (requests[1].id, requests[1].session_id) == ("request_2", "request_3")


def test_a_later_row_may_be_spelt_otherwise(trace):
    other = row(Session_ID=7.0, timestamp="１２．５", requestId="007", hash_ids=[str(2**64 - 1)])[:-1] + ", },"  # noqa: RUF001
    scenario = load_scenario(trace(row(), "# joined", other), session_metadata=True)
    [_, r] = scenario.requests
    assert (r.id, r.session_id, r.arrival_ms, [*r.hash_ids], scenario.warnings) == ("007", "7", 12.5, [2**64 - 1], ())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (row()[:-4], "not valid JSON"),
        (row() + row(), "not valid JSON: Extra data"),
        ("[1]", "a row must be a JSON object"),
        (row(timestamp=...), "timestamp: required"),
        (row(timestamp="noon"), 'timestamp: must be a number, not "noon"'),
        (row(timestamp=float("nan")), "timestamp: must be a finite number"),
        (row(timestamp=7).replace("7", "1e999"), "timestamp: must be a number"),
        (row(output_length=None), "output_length: required"),
        (row(output_length=10**12), "output_length: must be a whole number from 0 to 10,000,000"),
        (row(input_length=0), "input_length: must be a whole number from 1"),
        (row(input_length="1,024"), "input_length: must be a whole number"),
        (row(input_length=8.5), "input_length: must be a whole number"),
        (row(input_length=..., input_lenght=8), "input_lenght: unknown key; did you mean `input_length`?"),
        (row(input_length=..., hash_ids=[]), "hash_ids: imply 0 tokens"),
        (row(input_tokens=8), "input_tokens: is another name of `input_length`"),
        (row()[:-1] + ', "timestamp": 5}', "timestamp: this key is given twice"),
        (row(hash_ids=...), "hash_ids: required"),
        (row(hash_ids=[1, -2]), "hash_ids: must be a list of whole numbers from 0 to 2^64 - 1, but has -2"),
        (row(hash_ids=[2**64]), "hash_ids: must be a list of whole numbers from 0 to 2^64 - 1"),
        (row(hash_ids=[2.0**60]), "hash_ids: must be a list of whole numbers"),
        (row(input_length=513), "hash_ids: 513 tokens need 2 ids of 512 tokens each, but there are 1"),
        (row(output_token_ids=[1]), "output_token_ids: has 1 tokens"),
        (row(session_id=7.5), "session_id: must be text"),
        (row(delay=5), "delay: must be 0"),
    ],
)
def test_a_bad_row_has_its_line_and_field(trace, line, message):
    assert str(refusal(trace(row(), "", line, row()))).startswith(f"t.jsonl:3: {message}")


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        ([row(), row(wait_for=["a"])], "agentic_mooncake"),
        ([row(), row(chat_id=1, parent_chat_id=-1)], "--trace-format qwen-bailian"),
        ([row(), '{"schema": "dynamo.request.trace.v1", "event_type": "request_end"}'], "--trace-format dynamo"),
        (["when,in,out", "0,1,2"], "CSV"),
    ],
)
def test_other_kinds_of_trace_are_refused_by_name(trace, lines, name):
    error = refusal(trace(*lines))
    assert isinstance(error, UnsupportedError)
    assert name in str(error)


def test_an_unknown_key_is_reported_once(trace):
    scenario = load_scenario(trace(row(engine="e"), row(engine="e")))
    assert scenario.warnings == ("t.jsonl:1: engine: unknown key, ignored",)


@pytest.mark.parametrize(("unit", "scale"), [("s", 0.001), ("us", 1000), ("ns", 10**6)])
def test_every_unit_gives_the_same_arrivals(trace, unit, scale):
    expected = [request.arrival_ms for request in load_scenario(trace(*chat())).requests]
    found = [request.arrival_ms for request in load_scenario(trace(*chat(scale)), trace_time_unit=unit).requests]
    assert found == pytest.approx(expected, abs=1e-9)


def test_a_wrong_block_size_gives_the_right_one(trace):
    [warning] = load_scenario(trace(*chat()), trace_block_size=4096).warnings
    assert "imply 512" in warning
    assert "imply a block size of 512" in str(refusal(trace(*chat()), trace_block_size=64))


@pytest.mark.parametrize(
    "lines",
    [
        chat(),
        chat(start=1_700_000_000_000),
        chat(scale=0),
        chat(scale=100),
        [row(timestamp=time) for time in range(200)],
        [row(), row(timestamp=600_000)],
        [*chat(), row(hash_ids=[1, 2])],
    ],
    ids=["plain", "epoch", "burst", "quiet", "one-a-millisecond", "far-apart", "one-spare-id"],
)
def test_ordinary_traces_draw_no_warning(trace, lines):
    assert not load_scenario(trace(*lines)).warnings
