import pytest

import harness

CELLS = [(engine, mode) for engine in ("vllm", "sglang") for mode in ("full_prompt", "destination_missing")]
every_engine_and_mode = pytest.mark.parametrize("cell", CELLS, ids="-".join)


def full_log(spec):
    return harness.replay(spec | {"capture": {"tokens": True, "blocks": True}}).log


def of_kind(log, kind):
    return [event for event in log.events if event["kind"] == kind]


def by_request(log, kind):
    """For a kind that a request has at most once."""
    events = of_kind(log, kind)
    found = {event["request"]: event for event in events}
    assert len(found) == len(events)
    return found


def assert_nothing_is_lost_or_left(spec, log):
    """Each request ends once with the tokens that were sent, and every worker ends empty."""
    ends, tokens = by_request(log, "terminal"), of_kind(log, "token")
    assert ends.keys() == by_request(log, "handoff_completed").keys() == {request["id"] for request in spec["requests"]}
    longest = spec["engine"]["decode"]["rank"].get("max_model_len", float("inf"))
    for request in spec["requests"]:
        end = ends[request["id"]]
        assert [token["index"] for token in tokens if token["request"] == request["id"]] == [
            *range(end["output_length"])
        ]
        if end["status"] == "completed":
            assert end["output_length"] == min(request["output_tokens"], longest - request["input_tokens"])
    workers = sum(spec["topology"][pool]["initial_workers"] for pool in ("prefill", "decode"))
    assert [(final["used_blocks"], final["requests"]) for final in of_kind(log, "worker_final")] == [(0, [])] * workers
    verdict = harness.check(log)
    assert verdict, verdict
