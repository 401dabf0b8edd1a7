"""What faults leave to chance on a real clock is left out of a comparison, and nothing else is."""

import pytest

import harness
from harness.checks import compare_logs
from tests.builders import aggregated, disaggregated
from tests.unit.checks.logs import changed, dropped, with_header

KILL = {"kind": "kill", "request": "struck", "state": "transferring", "pool": "decode"}


def request(name, at_ms, tokens=2, **more):
    return {"id": name, "arrival_time_ms": at_ms, "input_tokens": 4, "output_tokens": tokens, **more}


def logged(requests, faults, workers=(1, 1)):
    spec = disaggregated([], workers=workers) | {"requests": requests, "faults": faults}
    return harness.replay(spec | {"capture": {"tokens": True, "blocks": True}}).log


def killed_at(at_ms, workers=(1, 1)):
    """The bystander decodes for about 40 ms."""
    turn = request("turn", 0, follows={"request_id": "bystander", "delay_ms": 200})
    return logged([request("bystander", 0, 15), turn, request("struck", at_ms), request("late", 900)], [KILL], workers)


def on_a_real_clock(log):
    return with_header(log, clock="real")


def statuses(log):
    return {event["request"]: event["status"] for event in log.events if event["kind"] == "terminal"}


def test_a_bystander_may_die_in_one_run_and_go_on_to_its_next_turn_in_the_other():
    dies, lives = killed_at(11), killed_at(100)
    assert (statuses(dies)["bystander"], statuses(lives)["turn"]) == ("failed", "completed")
    for sides in ((dies, on_a_real_clock(lives)), (lives, on_a_real_clock(dies))):
        verdict = compare_logs(*sides, "causal")
        assert verdict.ok, verdict.render()
        assert any(entry.startswith("fate of 2 requests") for entry in verdict.not_compared)
    assert not compare_logs(dies, lives, "causal").ok


@pytest.mark.parametrize(
    ("name", "workers", "status"),
    [("struck", (1, 1), "completed"), ("late", (1, 1), "failed"), ("bystander", (1, 2), "failed")],
)
def test_a_kill_excuses_nobody_else(name, workers, status):
    log = killed_at(11, workers)
    (finding,) = compare_logs(log, on_a_real_clock(changed(log, "terminal", name, status=status)), "causal").findings
    assert finding.request == name


def test_a_delayed_stop_leaves_open_how_far_the_request_decodes_but_not_its_status():
    def stopped(delay_ms):
        fail = {"kind": "fail", "request": "a", "state": "activating"}
        delay = {"kind": "delay", "request": "a", "message": "cancel", "delay_ms": delay_ms}
        return logged([request("a", 0, 9)], [fail, delay])

    at_once, late = stopped(0), on_a_real_clock(stopped(50))
    assert not compare_logs(at_once, stopped(50), "causal").ok
    verdict = compare_logs(at_once, late, "causal")
    assert verdict.ok, verdict.render()
    assert any(entry.startswith("decoding of 1 request") for entry in verdict.not_compared)
    assert not compare_logs(at_once, changed(late, "terminal", "a", status="canceled"), "causal").ok


def test_a_turn_that_a_time_limit_kept_from_one_run_does_not_rename_blocks():
    turn = request("b", 0, follows={"request_id": "a", "delay_ms": 100, "extends_prompt": True})
    spec = aggregated([]) | {"requests": [request("a", 0, 9), turn], "capture": {"blocks": True}}
    sent, unsent = (harness.replay(spec | {"max_sim_time_ms": limit}).log for limit in (900, 90))
    verdict = compare_logs(sent, unsent, "causal")
    assert verdict.ok, verdict.render()


def test_a_busy_prefill_worker_lets_a_request_outrun_its_stop():
    def stopped(other_ms, tokens):
        fault = {"kind": "fail", "request": "a", "state": "releasing"}
        return logged([request("a", 0, tokens), request("other", other_ms)], [fault])

    for tokens, status, left_out in ((9, "failed", "decoding"), (1, "completed", "fate")):
        busy, idle = stopped(11, tokens), stopped(100, tokens)
        assert (statuses(busy)["a"], statuses(idle)["a"]) == (status, "failed")
        verdict = compare_logs(busy, on_a_real_clock(idle), "causal")
        assert verdict.ok, verdict.render()
        assert any(entry.startswith(f"{left_out} of 1 request") for entry in verdict.not_compared)


def test_a_busy_decode_worker_may_not_have_reserved_when_the_stop_comes():
    def stopped(at_ms):
        fault = KILL | {"request": "a", "state": "awaiting_memory"}
        return logged([request("other", 0, 15), request("a", at_ms)], [fault])

    busy, idle = stopped(11), stopped(100)
    reserved = [
        any(e["kind"] == "destination_reserved" and e["request"] == "a" for e in s.events) for s in (busy, idle)
    ]
    assert reserved == [False, True]
    assert compare_logs(busy, on_a_real_clock(idle), "causal").ok
    assert not compare_logs(idle, on_a_real_clock(dropped(idle, "destination_reserved", "a")), "causal").ok


# The real engines' own stops

SGLANG = {"backend": "sglang", "rules": "sglang-1.0", "async_scheduling": False}


def starving(chunked_at_ms, workers=1):
    """While the long prompt waits between two chunks, the request that decodes runs out of memory."""
    rows = [(0, 4, 20), (chunked_at_ms, 22, 1)]
    spec = aggregated(rows, workers=workers, num_gpu_blocks=10, sglang={"chunked_prefill_size": 8}, **SGLANG)
    return harness.replay(spec | {"ignore_eos": True, "capture": {"tokens": True, "blocks": True}}).log


def test_a_race_decides_whether_a_request_that_shares_its_worker_runs_out_of_memory():
    fails, completes = starving(5), starving(100)
    assert (statuses(fails)["r0"], statuses(completes)["r0"]) == ("failed", "completed")
    assert compare_logs(completes, on_a_real_clock(fails), "causal").ok
    assert not compare_logs(completes, with_header(fails, clock="real", lockstep=True), "causal").ok


@pytest.mark.parametrize("set_up", [(100, 1), (5, 2)])
def test_a_request_that_has_its_worker_to_itself_must_not_fail(set_up):
    log = starving(*set_up)
    broken = changed(log, "terminal", "r0", status="failed")
    assert not compare_logs(log, on_a_real_clock(broken), "causal").ok


def test_a_race_decides_what_a_play_has_sent_when_one_of_its_requests_is_refused():
    def play(refused_at_ms):
        rows = [request("huge", refused_at_ms, input_tokens=999), request("other", 50), request("next", 0)]
        rows[2]["dependencies"] = [{"request_id": "huge", "trigger": "completion"}]
        return harness.replay(aggregated([]) | {"requests": [row | {"play_id": "p"} for row in rows]}).log

    early, late = play(0), play(100)
    assert (statuses(early).keys(), statuses(late).keys()) == ({"huge"}, {"huge", "other"})
    assert compare_logs(early, on_a_real_clock(late), "causal").ok
    assert not compare_logs(early, late, "causal").ok


def test_on_sglang_a_request_that_only_waits_decides_what_another_evicts():
    def run(last_at_ms):
        rows = [(0, 8, 1, [1, 2]), (50, 8, 1, [3, 4]), (100, 12, 1, [5, 6, 7])]
        rows += [(150, 28, 1, [5, 6, 7, 8, 9, 10, 11]), (last_at_ms, 9, 1, [1, 2, 12])]
        spec = aggregated(rows, num_gpu_blocks=11, max_num_seqs=1, sglang={"schedule_policy": "lpm"}, **SGLANG)
        return harness.replay(spec | {"capture": {"blocks": True}}).log

    waits, comes_later = run(150), run(200)
    first_evictions = [next(e for e in log.events if e["kind"] == "kv_removed") for log in (waits, comes_later)]
    assert first_evictions[0]["blocks"] != first_evictions[1]["blocks"]
    verdict = compare_logs(waits, on_a_real_clock(comes_later), "causal")
    assert verdict.ok, verdict.render()
