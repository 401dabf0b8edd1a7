"""Making a failure small without changing its reason."""

import time
from itertools import count

from harness.errors import InputError, TargetError
from harness.testing.editing import with_requests
from harness.testing.strategies import parity_spec
from harness.tools.hunt.oracle import Comparison, Failure, abnormal_outcomes, open_oracle
from harness.tools.hunt.shrinking import Reducer, shrink
from harness.workload.scenario import in_every_pool, load_scenario
from tests.builders import DYNAMO, FLAT
from tests.integration.plugin.bugs import misplaces
from tests.integration.plugin.support import Altered, slower
from tests.oracles.faulty import FAULTY

ONE_WORKER = {"kind": "aggregated", "workers": {"initial_workers": 1}}
TWO_POOLS = {"kind": "disaggregated", "prefill": {"initial_workers": 1}, "decode": {"initial_workers": 1}}


def request(name, prompt=4, output=2, **more):
    return {"id": name, "arrival_time_ms": 0, "input_tokens": prompt, "output_tokens": output, **more}


def shrunk(target, spec):
    spec = in_every_pool(spec, {"rules": DYNAMO}, has_handoff="decode" in spec["topology"])
    with open_oracle(Comparison(target)) as oracle:
        verdict = oracle.judge(load_scenario(spec))
        return shrink(Failure(spec, verdict, verdict.findings[0], False), oracle, time.time() + 600)


def test_turns_dependencies_and_faults_stay_valid_when_a_request_goes():
    turns = [request("a"), *(request(b, follows={"request_id": a, "delay_ms": 3}) for a, b in ("ab", "bc"))]
    faults = [{"kind": "full_destination", "request": name} for name in "bc"]
    spec = {"topology": TWO_POOLS, "requests": turns, "faults": faults}
    without_b = with_requests(spec, "ac")
    assert without_b["requests"][1]["follows"] == {"request_id": "a", "delay_ms": 3}
    assert without_b["faults"] == faults[1:]
    assert with_requests(spec, "c")["requests"] == [request("c")]

    edges = [{"request_id": "a"}, {"request_id": "b"}]
    graph = {"requests": [request("a"), request("b"), request("c", dependencies=edges)]}
    assert with_requests(graph, "bc")["requests"][1]["dependencies"] == edges[1:]


def test_two_requests_among_thousands_are_found_in_few_runs():
    runs = []

    def holds(spec):
        runs.append(spec)
        prompts = {row["id"]: row["input_tokens"] for row in spec["requests"]}
        return "r17" in prompts and prompts.get("r1500", 0) >= 37

    reducer = Reducer({"topology": ONE_WORKER, "requests": [request(f"r{n}", 900, 50) for n in range(2000)]}, holds)
    reducer.run()
    assert reducer.spec["requests"] == [request("r17", 1, 1), request("r1500", 37, 1)]
    assert len(runs) < 150


def test_requests_that_only_take_turns_go_with_their_workers():
    def one_more_than_workers(spec):
        ids, workers = [row["id"] for row in spec["requests"]], spec["topology"]["workers"]["initial_workers"]
        return {"a", "e"} <= set(ids) and len(ids) - 1 == workers

    topology = {"kind": "aggregated", "workers": {"initial_workers": 4}}
    reducer = Reducer({"topology": topology, "requests": [request(name) for name in "abcde"]}, one_more_than_workers)
    reducer.run()
    assert reducer.spec == {"topology": ONE_WORKER, "requests": [request("a", 1, 1), request("e", 1, 1)]}


def test_a_deadlock_does_not_become_a_request_that_never_fits(add_target):
    def stalls_on_both(scenario):
        bug = (
            "vllm-deadlock-stands"
            if "decode deadlock" in abnormal_outcomes(scenario)
            else "oversized-prompt-blocks-the-queue"
        )
        return FAULTY[bug].run(scenario)

    rank = {"block_size": 4, "timing_model": {"type": "fixed", "prefill_ms": 10, "decode_ms": 2}}
    rank |= {"kv_transfer_bytes_per_token": 1_000_000, "kv_transfer_bandwidth": 1}
    engine = {"prefill": {"rank": rank}, "decode": {"rank": rank | {"num_gpu_blocks": 3}}}
    spec = {"topology": TWO_POOLS, "engine": engine, "requests": [request("a"), request("b", 8)]}
    spec["requests"].append(request("c", arrival_time_ms=500))
    failure = shrunk(add_target("stalling", stalls_on_both), spec).failure
    assert len(failure.spec["requests"]) == 2
    assert abnormal_outcomes(load_scenario(failure.spec)) == {"decode deadlock"}


def test_a_smaller_spec_that_breaks_another_rule_is_not_taken(add_target):
    def two_bugs(scenario):
        return FAULTY["one-token-too-many" if len(scenario.requests) > 2 else "partial-block-leaks"].run(scenario)

    spec = {"topology": ONE_WORKER, "requests": [request(name) for name in "abcdef"]}
    failure = shrunk(add_target("twofold", two_bugs), spec).failure
    assert (failure.finding.rule, len(failure.spec["requests"])) == ("output-bounded", 3)


def test_an_interruption_keeps_the_best_so_far(add_target):
    def slow_on_small_specs(scenario):
        if len(scenario.requests) < 3:
            raise KeyboardInterrupt
        return FAULTY["one-token-too-many"].run(scenario)

    spec = {"topology": ONE_WORKER, "requests": [request(name) for name in "abcdefgh"]}
    result = shrunk(add_target("slow", slow_on_small_specs), spec)
    assert (result.finished, len(result.failure.spec["requests"])) == (False, 4)


def test_a_deadlock_on_a_prefill_worker_is_another_trouble_than_one_on_a_decode_worker():
    rank = {
        "num_gpu_blocks": 2,
        "block_size": 16,
        "rules": DYNAMO,
        "aic_nextn": 1,
        "preemption_mode": "fifo",
        "timing_model": {"type": "fixed", "prefill_ms": 0, "decode_ms": 2},
    }
    spec = {
        "version": 1,
        "topology": {"kind": "disaggregated", "prefill": {"initial_workers": 1}, "decode": {"initial_workers": 1}},
        "engine": {"rank": rank},
        "requests": [
            {"id": "long", "arrival_time_ms": 0, "input_tokens": 16, "output_tokens": 1},
            {"id": "short", "arrival_time_ms": 0, "input_tokens": 1, "output_tokens": 1},
        ],
    }
    assert abnormal_outcomes(load_scenario(spec)) == {"prefill deadlock"}


def test_a_smaller_spec_that_differs_in_another_field_is_not_taken(add_target):
    def two_bugs(scenario):
        return Altered(misplaces if len(scenario.requests) > 2 else slower).run(scenario)

    topology = {"kind": "aggregated", "workers": {"initial_workers": 2}}
    spec = {"topology": topology, "requests": [request(name) for name in "abcdef"]}
    failure = shrunk(add_target("twofold", two_bugs), spec).failure
    assert (failure.finding.field, len(failure.spec["requests"])) == ("placed.worker", 3)


def test_no_length_is_lowered_to_zero():
    def unless_one(spec):
        return 1 not in (spec["requests"][0]["input_tokens"], spec["requests"][0]["output_tokens"])

    reducer = Reducer({"topology": ONE_WORKER, "requests": [request("a", 9, 9)]}, unless_one)
    reducer.run()
    assert reducer.spec["requests"] == [request("a", 2, 2)]


def test_a_crash_does_not_become_another(add_target):
    def crashes(scenario):
        count = len(scenario.requests)
        raise TargetError(f"Traceback\n{'KeyError' if count > 2 else 'ZeroDivisionError'}: {count}")

    spec = {"topology": ONE_WORKER, "requests": [request(name) for name in "abcdef"]}
    assert shrunk(add_target("frail", crashes), spec).failure.finding.context == ["KeyError: 3"]


def test_the_settings_and_faults_of_a_real_engine_shrink_too():
    def stops_and_is_canceled(spec):
        try:
            scenario = load_scenario(spec)
        except InputError:
            return False
        stopping = {request.id for request in scenario.requests if request.ends_on_stop_token}
        return any(fault.kind == "cancel" and fault.request in stopping for fault in scenario.spec.faults)

    drawn = (parity_spec(seed, "sglang-1.0", "disaggregated", is_async=True, faults=True) for seed in count())
    reducer = Reducer(next(filter(stops_and_is_canceled, drawn)), stops_and_is_canceled)
    reducer.run()
    (row,), (fault,) = reducer.spec["requests"], reducer.spec["faults"]
    assert row == request(row["id"], 1, 1, max_tokens=2)
    assert fault.keys() == {"kind", "request", "after"}
    assert reducer.spec["engine"]["rank"] == {
        "backend": "sglang",
        "rules": "sglang-1.0",
        "async_scheduling": False,
        "timing_model": FLAT,
    }
