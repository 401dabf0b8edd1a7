"""What batching decides is left out of a `causal` comparison, and no more than that."""

import pytest

import harness
from harness.events.log import EventLog
from tests.builders import aggregated, disaggregated


def outgrowing(second_arrives_ms, **settings):
    spec = aggregated([(0, 4, 60), (second_arrives_ms, 4, 6)], num_gpu_blocks=8, **settings)
    return harness.replay(spec | {"capture": {"tokens": True}}).log


def tokens_of_first(log):
    return next(e["output_length"] for e in log.events if e["kind"] == "terminal" and e["request"] == "r0")


def one_token_short(log):
    last = tokens_of_first(log) - 1
    events = [e for e in log.events if (e.get("request"), e.get("index")) != ("r0", last)]
    return EventLog(log.header, [e | {"output_length": last} if e.get("status") == "failed" else e for e in events])


SPECULATION = {"aic_nextn": 3, "aic_nextn_accept_rates": "0.7,0.7,0.7"}


def test_how_far_a_speculating_request_gets_among_others_is_not_compared():
    logs = {tokens_of_first(log): log for log in (outgrowing(ms, **SPECULATION) for ms in (0, 11, 13, 15, 17, 500))}
    one, other, *_ = logs.values()
    verdict = harness.diff(one, other, level="causal")
    assert verdict.ok, verdict.render()
    assert any(entry.startswith("token count of 1 request") for entry in verdict.not_compared)


@pytest.mark.parametrize(("second_arrives_ms", "settings"), [(0, {}), (500, SPECULATION)])
def test_it_is_compared_without_speculation_or_without_others(second_arrives_ms, settings):
    log = outgrowing(second_arrives_ms, **settings)
    assert [f.rule for f in harness.diff(log, one_token_short(log), level="causal").findings] == ["causal"]


def test_without_caching_an_sglang_destination_stores_a_prompt_only_if_it_is_retracted():
    decode = {"num_gpu_blocks": 10, "sglang": {"clip_max_new_tokens": 0}}
    together, apart = (
        harness.replay(
            disaggregated([(0, 8, 24), (ms, 8, 24)], backend="sglang", enable_prefix_caching=False, decode=decode)
            | {"capture": {"blocks": True}}
        ).log
        for ms in (0, 500)
    )
    assert any(event["kind"] == "preempted" for event in together.events)
    verdict = harness.diff(together, apart, level="causal")
    assert verdict.ok, verdict.render()
