import shlex

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.errors import InputError
from harness.events.files import write_log
from harness.events.log import EventLog
from tests.builders import aggregated

SEEN = {"arrived": [], "first_token": [], "terminal": ["status", "output_length"]}


def timed(*requests, status="completed", clock="real", **header):
    """Each request is its arrival, its time to first token, and the time from there to its end."""
    end = {"status": status, "output_length": 2}
    events = [
        {"t_ms": float(t_ms), "kind": kind, "request": f"r{number}"} | (end if SEEN[kind] else {})
        for number, (arrival, ttft, rest) in enumerate(requests)
        for kind, t_ms in zip(SEEN, (arrival, arrival + ttft, arrival + ttft + rest), strict=True)
    ]
    header = {"format": "harness.events", "version": 1, "clock": clock, "observes": SEEN} | header
    return EventLog(header, sorted(events, key=lambda event: event["t_ms"]))


MODEL = timed((0, 100, 400), (1000, 1000, 50), clock="virtual")


def verdict_on(actual, expected=MODEL, **options):
    return harness.diff(expected, actual, level="timing", **options)


@pytest.mark.parametrize(
    ("first", "second", "complaint"),
    [
        ((140, 400), (1000, 50), None),
        ((60, 400), (1000, 80), None),
        ((140.1, 400), (1000, 50), "time to first token is 100.000 ms in expected and 140.100 ms in actual"),
        ((59.9, 400), (1000, 50), "off by -40.100 ms, where 20 ms + 20% allows 40.000 ms"),
        ((100, 400), (1000, 81), "time from first token to end is 50.000 ms"),
        ((140, 500), (1000, 50), "time from arrival to end is 500.000 ms"),
    ],
)
def test_each_latency_has_its_allowance(first, second, complaint):
    verdict = verdict_on(timed((7, *first), (1030, *second)))
    assert (verdict.ok, "timing" in verdict.passed) == (complaint is None,) * 2
    assert (complaint or "PASS") in str(verdict)


def test_tolerances_are_options_and_imply_the_level():
    slow = timed((0, 110, 400), (1000, 1100, 50))
    assert harness.diff(MODEL, slow, relative_tolerance=0.1, absolute_tolerance_ms=0)
    assert harness.diff(MODEL, slow, relative_tolerance=0, absolute_tolerance_ms=100)
    assert not harness.diff(MODEL, slow, relative_tolerance=0.09, absolute_tolerance_ms=0)


@pytest.mark.parametrize(
    "options",
    [
        {"relative_tolerance": -1},
        {"relative_tolerance": "1"},
        {"absolute_tolerance_ms": float("nan")},
        {"absolute_tolerance_ms": float("inf")},
        {"relative_tolerance": 0.1, "level": "causal"},
    ],
)
def test_bad_tolerances(options):
    with pytest.raises(InputError, match="tolerance"):
        harness.diff(MODEL, MODEL, **options)


def test_overlapping_requests_are_held_to_their_median_on_a_real_clock():
    burst = timed((0, 100, 900), (0, 300, 900), (0, 500, 900), clock="virtual")
    swapped = (0, 500, 900), (0, 100, 900), (0, 300, 900)
    assert verdict_on(timed(*swapped), burst)
    assert not verdict_on(timed(*swapped, clock="virtual"), burst)
    slow = timed((0, 100, 900), (0, 500, 900), (0, 500, 900))
    assert "median time to first token of 3 overlapping requests" in str(verdict_on(slow, burst))


@pytest.mark.parametrize(("count", "slow", "tail"), [(10, 1, "longest"), (100, 10, "p95"), (200, 1, "longest")])
def test_the_tail_of_overlapping_requests_counts(count, slow, tail):
    burst, run = [(0, 100, 900)] * count, [(0, 100, 900)] * (count - slow) + [(0, 100, 9000)] * slow
    assert verdict_on(timed(*burst), timed(*burst, clock="virtual"))
    for ours, theirs in ((burst, run), (run, burst)):
        (finding,) = verdict_on(timed(*theirs), timed(*ours, clock="virtual")).findings
        assert finding.message.startswith(f"{tail} time from first token to end of {count} overlapping requests")


@pytest.mark.parametrize("ttft", [100, 200], ids=["within", "beyond"])
def test_a_busy_host_neither_passes_nor_blames(ttft):
    # The smallest allowance is 30 ms.
    quiet, busy = (timed((0, ttft, 400), (1000, 1000, 50), lateness_ms=late) for late in (15, 15.1))
    assert verdict_on(quiet).undecided is None
    for verdict in (verdict_on(busy), verdict_on(MODEL, busy)):
        assert (verdict.ok, list(verdict.findings), "timing" in verdict.passed) == (False, [], False)
        assert str(verdict).startswith("NO VERDICT")


def with_hiccups(*times, slow=(), listed_all=True):
    spells = [{"t_ms": t_ms, "late_ms": 300} for t_ms in times] + [{"t_ms": 0, "late_ms": 1}] * listed_all
    run = timed(*[(1000 * n, 400 if n in slow else 100, 50) for n in range(10)], lateness_ms=300, late_spells=spells)
    return verdict_on(run, timed(*[(1000 * n, 100, 50) for n in range(10)], clock="virtual"))


def test_a_hiccup_voids_only_the_requests_that_it_met():
    verdict = with_hiccups(3050, slow=[3])
    assert (verdict.ok, "timing" in verdict.passed) == (True, True)
    assert "latencies of 1 request: the host was busy while they ran" in verdict.not_compared
    assert [finding.request for finding in with_hiccups(3050, slow=[3, 6]).findings] == ["r6"]


def test_many_hiccups_or_an_incomplete_list_leave_no_verdict():
    assert with_hiccups(1050, 3050, 5050).undecided
    assert with_hiccups(3050, listed_all=False).undecided


def test_a_busy_host_excuses_no_causal_divergence():
    verdict = verdict_on(timed((0, 100, 400), (1000, 1000, 50), status="failed", lateness_ms=500))
    assert [finding.rule for finding in verdict.findings] == ["causal"]


def test_nothing_to_time_is_no_pass():
    failed = timed((0, 100, 400), status="failed")
    assert [finding.rule for finding in verdict_on(failed, failed).findings] == ["nothing-compared"]


def test_exit_statuses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_log(MODEL, "model")
    write_log(timed((0, 130, 400), (1000, 1000, 50), lateness_ms=6), "run")

    def diff(*options):
        return CliRunner().invoke(cli, ["diff", "model", "run", *options], catch_exceptions=False)

    assert diff("--level", "timing").exit_code == 0
    assert diff("--absolute-tolerance-ms", "1").exit_code == 3
    failure = diff("--relative-tolerance", "0")
    again = shlex.split(failure.stdout.splitlines()[-1])[5:]
    assert (failure.exit_code, diff(*again).stdout) == (1, failure.stdout)


def test_live_says_how_late_it_was():
    # No real timer is punctual, so a tolerance of nothing can never be judged.
    options = {"relative_tolerance": 0, "absolute_tolerance_ms": 0}
    assert "too busy" in harness.compare(aggregated([(0, 4, 2)]), target="live", against="offline", **options).undecided
