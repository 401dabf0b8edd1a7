import pytest

import harness
from harness.checks import compare_logs, default_level, judge
from harness.events.log import EventLog, observed
from harness.events.normalize import normalize
from tests.builders import aggregated
from tests.unit.checks.logs import (
    AGG,
    CUT,
    DESTINATION_FIRST,
    LINK,
    SOUND,
    SOURCE_FIRST,
    changed,
    doubled,
    dropped,
    log_of,
    moved,
    restrict,
    retimed,
    with_header,
    with_pools,
)

both_levels = pytest.mark.parametrize("level", ["exact", "causal"])


def divergence(expected, actual, level):
    (finding,) = compare_logs(expected, actual, level).findings
    assert not compare_logs(actual, expected, level).ok
    return finding


def served(*requests, workers=1):
    """One worker's log of requests given as (id, start, prompt blocks, blocks reused). Each takes 10 ms."""
    lines = []
    for name, start, blocks, reused in requests:
        lines += [
            f"{start} arrived {name} {4 * len(blocks) + 1} 1 {str(blocks).replace(' ', '')}",
            f"{start} placed {name} agg/0",
            f"{start} admitted {name} agg/0 {4 * reused}",
            f"{start + 10} kv_stored {name} agg/0 {reused} {str(blocks[reused:]).replace(' ', '')}",
            f"{start + 10} terminal {name} completed 1",
        ]
    return log_of("\n".join(sorted(lines, key=lambda line: float(line.split()[0]))), pool={"workers": workers})


@pytest.mark.parametrize("name", SOUND)
def test_a_log_equals_its_normal_form(name):
    assert compare_logs(SOUND[name], normalize(SOUND[name]), "exact").ok


@pytest.mark.parametrize("log", [AGG, SOURCE_FIRST, DESTINATION_FIRST])
def test_exact_notices_the_loss_of_any_event_and_a_change_of_any_value(log):
    for position, event in enumerate(log.events):
        before, after = log.events[:position], log.events[position + 1 :]
        assert not compare_logs(log, EventLog(log.header, before + after), "exact").ok
        for name, value in event.items():
            if isinstance(value, int | float):
                assert not compare_logs(
                    log, EventLog(log.header, [*before, event | {name: value + 1}, *after]), "exact"
                ).ok


def test_causal_notices_the_loss_of_any_event_if_requests_run_one_by_one():
    log = SOURCE_FIRST
    for position, event in enumerate(log.events):
        # A stopped request need not have been placed in both pools.
        if (event["kind"], event.get("request")) != ("placed", "c"):
            rest = EventLog(log.header, log.events[:position] + log.events[position + 1 :])
            assert not compare_logs(log, rest, "causal").ok, event


def test_a_divergence_names_the_request_the_event_and_both_values():
    actual = changed(changed(AGG, "admitted", "b", reused_input_tokens=8), "terminal", "d", status="failed")
    verdict = compare_logs(AGG, actual, "exact", names=("offline", "live"))
    (finding,) = verdict.findings
    assert (finding.rule, finding.request, finding.others) == ("exact", "b", 1)
    assert finding.message == "admitted differs: reused_input_tokens is 4 in offline and 8 in live"
    assert sum(line.startswith(">") for line in finding.context) == 2
    assert verdict.render("harness diff x y").endswith("Reproduce: harness diff x y")


def test_a_missing_request_is_named():
    actual = EventLog(AGG.header, [event for event in AGG.events if event.get("request") != "c"])
    finding = divergence(AGG, actual, "exact")
    assert (finding.request, finding.message) == ("c", "a has arrived where b has nothing more")


def test_blocks_are_shown_by_request_and_position():
    finding = divergence(AGG, changed(AGG, "kv_removed", blocks=[3]), "exact")
    assert finding.message == "kv_removed differs: blocks[0] is a[1] in a and b[1] in b"


def test_a_time_within_the_tolerance_is_no_difference_of_order():
    late = {"b", "source_released", "handoff_completed"}
    for log in (AGG, SOURCE_FIRST):
        actual = retimed(log, lambda e: e["t_ms"] + (9e-7 if late & {e.get("request"), e["kind"]} else 0))
        actual.events.sort(key=lambda event: event["t_ms"])
        if log is SOURCE_FIRST:
            assert [e["kind"] for e in normalize(actual).events] != [e["kind"] for e in normalize(log).events]
        assert compare_logs(log, actual, "exact").ok


def test_a_time_beyond_the_tolerance_differs_at_exact_only():
    actual = retimed(AGG, lambda event: event["t_ms"] + (2e-6 if event["t_ms"] == 42 else 0))
    assert "t_ms is 42.0 in a and 42.000002 in b" in divergence(AGG, actual, "exact").message
    assert compare_logs(AGG, actual, "causal").ok


@both_levels
def test_order_within_an_instant_counts_where_the_protocol_fixes_it(level):
    actual = moved(SOURCE_FIRST, "source_released", "a", before="destination_activated")
    assert divergence(SOURCE_FIRST, actual, level).message == "a has destination_activated where b has source_released"


@both_levels
def test_the_two_cleanups_are_unordered(level):
    assert compare_logs(SOURCE_FIRST, moved(SOURCE_FIRST, "destination_canceled", "c", before="terminal"), level).ok


def test_causal_lets_the_release_come_after_the_decode_run():
    actual = changed(changed(SOURCE_FIRST, "source_released", "a", t_ms=50.0), "handoff_completed", "a", t_ms=51.0)
    assert compare_logs(SOURCE_FIRST, actual, "causal").ok


def test_causal_lets_a_live_system_pick_both_workers_at_once():
    assert compare_logs(SOURCE_FIRST, moved(SOURCE_FIRST, "placed", "a", nth=1, before="admitted"), "causal").ok


@both_levels
def test_only_what_both_observe_is_compared_and_the_rest_is_listed(level):
    view = {kind: fields for kind, fields in observed(AGG).items() if kind != "token"} | {"admitted": frozenset()}
    verdict = compare_logs(AGG, restrict(AGG, view), level)
    assert verdict.ok
    assert (
        "admitted.pool, admitted.worker, admitted.reused_input_tokens, token: not observed by b" in verdict.not_compared
    )


@both_levels
def test_nothing_in_common_is_a_failure(level):
    a, b = restrict(AGG, {"arrived": frozenset()}), restrict(AGG, {"terminal": frozenset()})
    assert divergence(a, b, level).rule == "nothing-compared"
    assert divergence(EventLog(AGG.header, []), EventLog(AGG.header, []), level).rule == "nothing-compared"


def test_overlap_hides_batching_and_says_so():
    actual = dropped(dropped(changed(AGG, "admitted", "b", reused_input_tokens=0), "preempted"), "admitted", "b", 1)
    verdict = compare_logs(AGG, actual, "causal")
    assert verdict.ok
    assert "reuse of 2 requests: overlap could have changed it" in verdict.not_compared
    assert "preemptions and readmissions of 2 requests: overlap could have changed it" in verdict.not_compared


@pytest.mark.parametrize(
    "actual",
    [
        changed(AGG, "terminal", "b", status="failed"),
        dropped(AGG, "token", "b", 1),
        dropped(AGG, "admitted", "a"),
        changed(AGG, "worker_final", used_blocks=1),
        changed(AGG, "admitted", "d", reused_input_tokens=4),
        changed(AGG, "kv_stored", "d", blocks=[4]),
        doubled(AGG, "admitted", "d"),
    ],
)
def test_overlap_hides_neither_the_protocol_nor_a_later_request_with_blocks_of_its_own(actual):
    assert divergence(AGG, actual, "causal").rule == "causal"


def test_a_prefix_left_by_a_finished_request_is_compared_despite_overlap():
    expected = served(("a", 0, [1, 2], 0), ("b", 20, [1, 3], 1), ("c", 21, [1, 4], 1))
    actual = served(("a", 0, [1, 2], 0), ("b", 20, [1, 3], 1), ("c", 21, [1, 4], 0))
    assert divergence(expected, actual, "causal").request == "c"


def test_overlap_on_one_side_or_a_swap_of_arrivals_is_a_race():
    expected = served(("a", 0, [1, 2], 0), ("b", 20, [1, 3], 1))
    assert compare_logs(expected, served(("a", 0, [1, 2], 0), ("b", 5, [1, 3], 0)), "causal").ok
    assert compare_logs(expected, served(("b", 0, [1, 3], 0), ("a", 20, [1, 2], 1)), "causal").ok
    assert not compare_logs(expected, served(("a", 0, [1, 2], 0), ("b", 10, [1, 3], 0)), "causal").ok


def test_the_worker_is_compared_unless_the_placements_raced():
    expected = served(("a", 0, [1], 0), ("b", 1, [2], 0), workers=2)
    assert divergence(expected, changed(expected, "placed", "b", worker=1), "causal").request == "b"
    swapped = changed(served(("b", 0, [2], 0), ("a", 1, [1], 0), workers=2), "placed", "a", worker=1)
    verdict = compare_logs(changed(expected, "placed", "b", worker=1), swapped, "causal")
    assert verdict.ok
    assert "worker choice of 2 requests: the order of placement could have raced" in verdict.not_compared


def test_a_burst_may_go_to_the_workers_in_any_order_but_not_all_to_one():
    burst = changed(served(("a", 0, [1], 0), ("b", 0, [2], 0), workers=2), "placed", "b", worker=1)
    all_on_one = served(("a", 0, [1], 0), ("b", 1, [2], 0), workers=2)
    assert compare_logs(burst, changed(all_on_one, "placed", "a", worker=1), "causal").ok
    assert divergence(burst, all_on_one, "causal").message == "placed differs: worker is 1 in a and 0 in b"


def test_the_size_of_a_transfer_is_open_only_if_it_depends_on_an_open_cache():
    expected = changed(SOURCE_FIRST, "terminal", "a", t_ms=150.0)
    actual = changed(expected, "transfer_started", "b", tokens=8, duration_ms=8.0)
    assert compare_logs(expected, actual, "causal").ok
    by_prompt = with_header(expected, transfer=LINK | {"timing_mode": "full_prompt"})
    assert divergence(by_prompt, actual, "causal").request == "b"


def test_causal_leaves_out_requests_that_the_time_limit_cut():
    early = EventLog(
        CUT.header, [*(event for event in AGG.events if event["t_ms"] <= 14), CUT.events[-1] | {"t_ms": 14}]
    )
    verdict = compare_logs(AGG, early, "causal")
    assert verdict.ok
    assert "all events of 3 requests: the time limit cut them" in verdict.not_compared
    assert divergence(AGG, CUT, "causal").rule == "nothing-compared"


def test_what_a_level_passes_over_is_listed():
    queued = EventLog(AGG.header, [AGG.events[0], {"t_ms": 0.0, "kind": "queued", "request": "a"}, *AGG.events[1:]])
    for expected, actual, level, note in [
        (AGG, queued, "causal", "queueing of 1 request"),
        (SOUND["scaled"], dropped(SOUND["scaled"], "startup_canceled"), "causal", "scaling of 2 workers"),
        (CUT, changed(CUT, "time_limit", last_active_ms=1.0), "exact", "time_limit.last_active_ms"),
    ]:
        assert note in [entry.partition(":")[0] for entry in compare_logs(expected, actual, level).not_compared]


def test_judge_fails_two_equal_logs_that_break_a_rule():
    log = with_pools(AGG, max_num_seqs=1)
    verdict = judge(log, log, "exact", names=("old", "new"))
    assert [(finding.rule, finding.log) for finding in verdict.findings] == [
        ("max-num-seqs", "old"),
        ("max-num-seqs", "new"),
    ]
    assert not verdict.ok
    assert {"exact", "max-num-seqs"} <= set(judge(AGG, AGG, "exact").passed)


def test_the_default_level_follows_the_clocks():
    assert default_level(AGG, AGG) == "exact"
    assert default_level(AGG, SOUND["real clock"]) == default_level(EventLog({}, []), AGG) == "causal"


def test_a_failing_verdict_is_false_and_prints_as_its_report():
    verdict = compare_logs(AGG, dropped(AGG, "terminal"), "exact")
    assert not verdict
    assert str(verdict).startswith("FAIL")
    assert compare_logs(AGG, AGG, "exact")


def test_a_different_set_up_is_named():
    other = with_header(AGG, pools={"agg": AGG.header["pools"]["agg"] | {"num_blocks": 999}})
    assert "the set-up: agg.num_blocks is 4 in a and 999 in b" in compare_logs(AGG, other, "exact").not_compared


@pytest.mark.parametrize("header", [{"format": "harness.events", "version": 1}, AGG.header | {"max_sim_time_ms": 1e6}])
def test_a_log_that_just_stops_does_not_pass(header):
    verdict = judge(AGG, EventLog(header, AGG.events[:1]), "causal")
    assert {"all-end", "causal"} <= {finding.rule for finding in verdict.findings}


def stalled_at(log, time_ms):
    stall = {"t_ms": time_ms, "kind": "stalled", "requests": ["a"]}
    return EventLog(log.header, [*(event for event in log.events if event["t_ms"] <= time_ms), stall])


@both_levels
def test_a_stall_is_one_finding(level):
    stalled = stalled_at(AGG, 0.0)
    for sides in ((AGG, stalled), (stalled, AGG)):
        verdict = judge(*sides, level)
        assert [finding.rule for finding in verdict.findings] == ["no-stall"]
        assert level not in verdict.passed
        assert compare_logs(*sides, level).findings


@pytest.mark.parametrize(("named", "rules"), [(["r0"], ["no-stall"]), ([], ["no-stall", "exact"])])
def test_a_request_that_was_lost_with_a_stalled_run_is_no_divergence(named, rules):
    whole = harness.replay(aggregated([(0, 4, 9), (1, 4, 1)])).log
    kept = [event for event in whole.events if event.get("request") == "r1"]
    stall = {"t_ms": kept[-1]["t_ms"], "kind": "stalled", "requests": named}
    assert [f.rule for f in judge(whole, EventLog(whole.header, [*kept, stall]), "exact").findings] == rules


@both_levels
def test_a_divergence_before_a_stall_is_still_found(level):
    stalled = stalled_at(changed(AGG, "arrived", "a", requested_output_length=3), 0.0)
    assert [finding.rule for finding in judge(AGG, stalled, level).findings] == ["no-stall", level]


def test_how_far_a_request_got_when_its_worker_died_is_a_race_but_its_status_is_not():
    def death(*steps, status="failed", lost="prefill/0"):
        lines = ["0 arrived a 8 2 [1,2]", "0 placed a prefill/0", *steps, f"2 worker_lost - {lost}"]
        return log_of("\n".join([*lines, f"2 terminal a {status} 0"]), ("prefill", "decode"))

    admitted = "1 admitted a prefill/0 0"
    verdict = compare_logs(death(), death(admitted), "causal")
    assert verdict.ok
    assert any(entry.startswith("progress of 1 request") for entry in verdict.not_compared)
    assert divergence(death(), death(status="canceled"), "causal").request == "a"
    assert divergence(death(lost="decode/0"), death(admitted, lost="decode/0"), "causal").request == "a"
