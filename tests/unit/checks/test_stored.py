"""A log that stays on disk gets the verdict that it gets in memory, however finely it is cut into parts."""

import json
from dataclasses import replace
from itertools import permutations

import pytest

from harness.checks import history
from harness.checks.compare import tracks
from harness.checks.compare.logs import judge
from harness.checks.invariants import check
from harness.errors import InputError
from harness.events import files, spool
from harness.events.files import log_lines, open_log, read_log, write_log
from harness.events.log import EventLog
from tests.unit.checks.logs import AGG, SCALED, SOURCE_FIRST, changed, dropped, log_of, with_header
from tests.unit.checks.test_invariants import BROKEN, SOUND


@pytest.fixture(autouse=True)
def every_log_is_long(monkeypatch):
    monkeypatch.setattr(files, "LONG", 0)
    monkeypatch.setattr(history, "PART_BYTES", 1)
    monkeypatch.setattr(spool, "_AT_A_TIME", 3)
    monkeypatch.setattr(spool, "_SEGMENT_CHARACTERS", 500)


def read_history(path, like=None):
    return history.history_of(open_log(path, like))


@pytest.fixture
def both(tmp_path):
    def read(log, like=None):
        write_log(log, tmp_path / "log.jsonl")
        long = read_history(tmp_path / "log.jsonl", like)
        assert isinstance(long.events, spool.Spool)
        return read_log(tmp_path / "log.jsonl"), long

    return read


def on_a_real_clock(log):
    return EventLog(log.header | {"clock": "real"}, log.events)


@pytest.mark.parametrize("rule", [None, *BROKEN])
def test_the_invariants_find_the_same(both, rule):
    for log in BROKEN[rule] if rule else SOUND.values():
        short, long = both(log)
        assert check(long) == check(short)


def test_undeclared_kinds_are_met_in_the_order_of_the_log_under_any_hash_seed(both):
    short, long = both(SOURCE_FIRST)
    kinds = list(dict.fromkeys(event["kind"] for event in SOURCE_FIRST.events))
    assert list(history.History(short).carried) == list(long.carried) == kinds


@pytest.mark.parametrize("level", ["exact", "causal", "timing"])
def test_a_comparison_finds_the_same(both, level):
    logs = [AGG, SOURCE_FIRST, on_a_real_clock(SOURCE_FIRST), *(broken[0] for broken in BROKEN.values())]
    pairs = [*permutations(logs[:3], 2), *((SOURCE_FIRST if "transfer" in x.header else AGG, x) for x in logs)]
    for expected, actual in pairs:
        short, long = both(expected)
        other_short, other_long = both(actual, like=long)
        verdict = judge(short, other_short, level)
        assert judge(long, other_long, level) == verdict
        if expected.events == actual.events:
            assert judge(short, other_long, level) == verdict


@pytest.mark.parametrize("clock", ["virtual", "real"])
def test_equal_logs_list_all_that_the_causal_level_leaves_out(both, clock):
    for log in [*SOUND.values(), *(broken[0] for broken in BROKEN.values())]:
        short, long = both(with_header(log, clock=clock))
        other_short, other_long = both(with_header(log, clock=clock), like=long)
        assert other_long.has_events_of(long)
        assert judge(long, other_long, "causal") == judge(short, other_short, "causal")


def judged_as_strangers_are(both, expected, actual, level):
    """The verdict on logs that begin alike, which must not depend on one's being read beside the other."""
    first = both(expected)[1]
    second, stranger = both(actual, like=first)[1], both(actual)[1]
    assert not second.has_events_of(first)
    assert (list(second.events), second.carried) == (list(stranger.events), stranger.carried)
    verdict = judge(first, second, level)
    assert verdict == judge(first, stranger, level)
    return verdict


@pytest.mark.parametrize("level", ["exact", "causal"])
def test_no_late_change_hides_among_lines_that_are_the_same(both, level):
    for at, event in list(enumerate(AGG.events))[5:]:
        last = list(event)[-1]
        value = event[last]
        other = value + 1 if isinstance(value, int) else [*value, "a" if last == "requests" else 99]
        for instead in ([], [event | {last: other}]):
            log = replace(AGG, events=[*AGG.events[:at], *instead, *AGG.events[at + 1 :]])
            verdict = judged_as_strangers_are(both, AGG, log, level)
            assert level == "causal" or not verdict.ok


def test_a_breach_in_lines_that_are_the_same_is_found_in_both_logs(both):
    broken = changed(AGG, "token", "a", 1, index=5)
    verdict = judged_as_strangers_are(both, broken, changed(broken, "terminal", "d", output_length=0), "exact")
    assert [finding.log for finding in verdict.findings if finding.rule == "token-order"] == ["a", "b"]


def test_a_request_with_the_same_lines_is_checked_again_if_the_workers_differ(both):
    early = changed(SCALED, "worker_removed", t_ms=6.0)
    findings = judged_as_strangers_are(both, SCALED, early, "exact").findings
    assert ("drain-loses-nothing", "b", "b") in [(finding.rule, finding.log, finding.request) for finding in findings]


def test_a_request_with_the_same_lines_diverges_if_its_blocks_are_another_requests(both):
    log = log_of("\n".join(f"{n} arrived r{n} 4 1 [{n}]" for n in range(9)))
    for level in ("exact", "causal"):
        verdict = judged_as_strangers_are(both, log, changed(log, "arrived", "r7", blocks=[8]), level)
        assert [finding.request for finding in verdict.findings if finding.rule == level] == ["r8"]


def test_logs_that_begin_alike_are_each_held_to_their_own_header(both):
    small = with_header(dropped(AGG, "token", "d"), pools={"agg": AGG.header["pools"]["agg"] | {"block_size": 8}})
    findings = judged_as_strangers_are(both, AGG, small, "exact").findings
    assert ("reuse-whole-blocks", "b") in [(finding.rule, finding.log) for finding in findings]


def test_a_stall_in_one_log_does_not_excuse_the_same_lines_in_the_other(both):
    unfinished = dropped(AGG, "terminal", "a")
    stalled = replace(unfinished, events=[*unfinished.events, {"t_ms": 50.0, "kind": "stalled"}])
    findings = judged_as_strangers_are(both, stalled, unfinished, "exact").findings
    assert [finding.log for finding in findings if finding.rule == "all-end"] == ["b"]


def test_equal_events_are_held_to_the_spec_only_in_the_log_that_has_it(both):
    asked = [{"request": name, "input_length": 1, "output_length": 0} for name in history.History(AGG).requests]
    with_spec = with_header(AGG, specified={"requests": asked, "scaling": False})
    for pair, name in (((AGG, with_spec), "b"), ((with_spec, AGG), "a")):
        short, long = both(pair[0])
        other_short, other_long = both(pair[1], like=long)
        verdict = judge(long, other_long, "exact")
        assert verdict == judge(short, other_short, "exact")
        assert {(finding.rule, finding.log) for finding in verdict.findings} >= {("output-bounded", name)}
        assert {finding.log for finding in verdict.findings} == {name}


def test_divergences_beyond_those_that_are_kept_are_all_counted(both, monkeypatch):
    monkeypatch.setattr("harness.checks.compare.logs.MOST_PLACES", 2)
    lines = "{0} arrived r{0} 4 1 [{0}]\n{0}.5 terminal r{0} {1}"
    a, b = (
        log_of("\n".join(lines.format(n, "failed 0" if n in failing else "completed 1") for n in range(9)))
        for failing in ((), (1, 2, 4, 7))
    )
    finding = judge(both(a)[1], both(b)[1], "exact").findings[-1]
    assert (finding.request, [more.request for more in finding.more], finding.others) == ("r1", ["r2"], 3)


def test_a_bad_line_after_lines_that_are_the_same_is_named(both, tmp_path):
    lines = list(log_lines(AGG))
    (tmp_path / "bad").write_text("".join([*lines[:22], "{}\n", *lines[22:]]))
    with pytest.raises(InputError, match="bad:23"):
        read_history(tmp_path / "bad", like=both(AGG)[1])


def test_a_missing_temporary_folder_is_named_as_the_cause(both, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(InputError, match=r"log.jsonl: cannot keep a working copy: No such file.*set TMPDIR"):
        both(AGG)


def test_logs_with_the_same_events_are_each_held_to_their_own_header(both):
    _, first = both(AGG)
    _, second = both(EventLog(AGG.header | {"request_count": 9}, AGG.events), like=first)
    assert second.has_events_of(first)
    assert [(finding.rule, finding.log) for finding in judge(first, second, "exact").findings] == [("all-arrive", "b")]


@pytest.mark.parametrize("events", [AGG.events[:-1], [*AGG.events, AGG.events[-1]]])
def test_a_longer_or_shorter_log_is_not_taken_for_the_same(both, events):
    _, long = both(replace(AGG, events=events), like=both(AGG)[1])
    assert list(long.events) == events


def test_lines_that_only_the_slow_reader_takes_give_the_same_events(tmp_path):
    header, *lines = log_lines(AGG)
    lines[0] = json.dumps(AGG.events[0] | {"t_ms": 0, "input_length": float(AGG.events[0]["input_length"])}) + "\n\n"
    lines[7] = json.dumps(dict(reversed(AGG.events[7].items())) | {"t_ms": int(AGG.events[7]["t_ms"])}) + "\r\n"
    (tmp_path / "log").write_text("".join(["\n", header, *lines, *"\n" * 12]))
    assert json.dumps(list(read_history(tmp_path / "log").events)) == json.dumps(read_log(tmp_path / "log").events)


def test_both_readers_accept_and_refuse_alike(tmp_path):
    def outcome(read):
        try:
            return json.dumps(list(read(tmp_path / "log").events))
        except InputError as error:
            return str(error)

    start = "".join(list(log_lines(AGG))[:7]) + "\n"
    awkward = [None, True, -1, 1, 1.0, 0.5, 2**70, "agg", [1], ["a"]]
    samples = {event["kind"]: event for event in AGG.events}
    for sample in map(samples.get, ("arrived", "terminal", "worker_final")):
        variants = [sample | {key: value} for key in [*sample, "holder", "request"] for value in awkward]
        variants += [{k: v for k, v in sample.items() if k != key} for key in sample]
        for line in [*map(json.dumps, variants), json.dumps(sample) * 2, json.dumps(sample, indent=1)]:
            (tmp_path / "log").write_text(start + line)
            assert outcome(read_history) == outcome(read_log), line


@pytest.mark.parametrize("at", [0, 27, 28, 31, 32, 59, 60, 99, 100])
def test_an_abridged_track_shows_the_difference_as_the_whole_one_does(at, monkeypatch):
    monkeypatch.setattr(tracks, "_AT_A_TIME", 4)
    ours = [{"t_ms": float(n), "kind": "kv_removed", "blocks": [n]} for n in range(100)]
    theirs = [*ours[:at], {"t_ms": 0.0, "kind": "worker_lost"}, *ours[at:]]
    for sides in permutations((ours, theirs)):
        (abridged,) = tracks.abridged_tracks(*sides, key=lambda event: 0)
        short, whole = (tracks.first_divergence(t, timed=True) for t in (abridged, tracks.Track(None, *sides)))
        assert len(abridged.expected) < 10
        assert tracks.explain(short, "exact", ("a", "b")) == tracks.explain(whole, "exact", ("a", "b"))
