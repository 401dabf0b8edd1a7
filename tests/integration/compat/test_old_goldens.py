"""A golden of an earlier release records less than today's log. It still holds the log to all that it has."""

import json
from pathlib import Path

import pytest

from harness.conformance.golden import match_golden

GOLDEN = str(Path(__file__).with_name("v1") / "golden.jsonl")


def later(*changes):
    header, *events = map(json.loads, Path(GOLDEN).read_text().splitlines())
    for change in changes:
        change(header, events)
    return "".join(json.dumps(line) + "\n" for line in [header, *events])


def new_keys(header, events):
    header["seed"] = 7
    header["pools"]["agg"]["host_blocks"] = 0


def new_kind(header, events):
    header["observes"]["offloaded"] = ["blocks"]
    # It names a block first, so every later block has another number.
    for event in events:
        if "blocks" in event:
            event["blocks"] = [block + 1 for block in event["blocks"]]
    events.insert(0, {"t_ms": 0.0, "kind": "offloaded", "blocks": [0]})


def new_field(header, events):
    header["observes"]["admitted"].append("queue_ms")
    for event in events:
        if event["kind"] == "admitted":
            event["queue_ms"] = 0.0


ADDITIONS = new_keys, new_kind, new_field


def test_additions_pass_and_are_named():
    text = later(*ADDITIONS)
    assert match_golden(GOLDEN, text).mismatch is None
    assert set(match_golden(GOLDEN, text).additions) == {
        "offloaded",
        "admitted.queue_ms",
        "header.seed",
        "header.pools.agg.host_blocks",
    }


def first(events, kind):
    return next(event for event in events if event["kind"] == kind)


@pytest.mark.parametrize(
    ("change", "explanation"),
    [
        (lambda h, e: h["pools"]["agg"].update(num_blocks=17), "pools.agg.num_blocks: golden 16, offline 17"),
        (lambda h, e: h.pop("max_in_flight"), "max_in_flight: golden 1, offline (absent)"),
        (lambda h, e: h["observes"].pop("preempted"), "the header differs in observes.preempted\n"),
        (lambda h, e: h["observes"]["token"].remove("index"), "the header differs in observes.token\n"),
        (lambda h, e: first(e, "admitted").update(reused_input_tokens=4), "reused_input_tokens"),
        (lambda h, e: first(e, "admitted").pop("worker"), "worker"),
        (lambda h, e: e.remove(first(e, "token")), "token"),
        (lambda h, e: e.insert(4, first(e, "first_token") | {"kind": "preempted"}), "preempted"),
        (lambda h, e: e.append({"t_ms": 99.0, "kind": "time_limit", "last_active_ms": 28.0}), "time_limit"),
        (lambda h, e: e[-1].update(t_ms=28.000000001), "the line differs"),
    ],
)
def test_a_change_fails_among_additions(change, explanation):
    mismatch = match_golden(GOLDEN, later(change, *ADDITIONS)).mismatch
    assert explanation in mismatch
    assert '"format"' not in mismatch


def test_an_emptied_golden_is_not_an_old_one(tmp_path):
    (tmp_path / "golden").write_text('{"format": "harness.events", "version": 1, "observes": {}}\n')
    assert match_golden(str(tmp_path / "golden"), later()).mismatch
