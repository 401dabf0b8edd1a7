"""Bad rows, unsupported combinations and options with no effect, in the formats that have turns or dependencies."""

import pytest

from harness.errors import UnsupportedError
from harness.workload.scenario import load_scenario
from tests.unit.spec.support import refusal, spec
from tests.unit.workload.support import DISAGGREGATED, FLAGS_OF, edited, sample, written

SESSIONS, V2, OLDER = "mooncake-sessions", "agentic-mooncake-v2", "agentic-mooncake-legacy"
APPLIED, PLAIN, AGENT = "applied-compute-agentic", "dynamo-request-trace", "dynamo-request-trace-agentic"
SIZES = {"input_tokens": 8, "output_tokens": 2, "request_count": 3}


@pytest.mark.parametrize(
    ("name", "line", "path", "value", "message"),
    [
        (SESSIONS, 5, "timestamp", 1039, "timestamp: is before 1040"),
        (SESSIONS, 1, "timestamp", ..., "timestamp: required"),
        (V2, 1, "version", 3, "version: must be"),
        (V2, 1, "block_size", ..., "block_size: required"),
        (V2, 3, "request_id", "plan", 'request_id: "plan" is the id on line 2 too'),
        (V2, 3, "not_before_ms", -1, "not_before_ms: must be a number, at least 0"),
        (V2, 3, "play_id", ..., "play_id: required"),
        (V2, 3, "play_id", "job-2", 'dependencies: "plan" belongs to another play'),
        (
            V2,
            3,
            "dependencies.0.request_id",
            "plam",
            'dependencies: no request has the id "plam"; did you mean `plan`?',
        ),
        (V2, 3, "dependencies.0.request_id", "search", 'dependencies: a cycle: "search" waits for "search"'),
        (V2, 3, "dependencies.0.relation", "join", "dependencies[0].trigger: only the relation `spawn`"),
        (V2, 3, "dependencies.0.delay_ms", "5 s", "dependencies[0].delay_ms: must be"),
        (V2, 3, "wait_for", ["plan"], "wait_for: belongs to the older form"),
        (OLDER, 1, "wait_for", ["read"], 'wait_for: a cycle: "plan" waits for "read" waits for "plan"'),
        (OLDER, 2, "wait_for", "plan", "wait_for: must be a list of request ids"),
        (OLDER, 2, "request_id", ..., "request_id: required"),
        (OLDER, 2, "delay_ms", 1, "delay_ms: is another name of `delay`"),
        (APPLIED, 2, "tool_call_latency", [], "tool_call_latency: has 0 entries, but `num_turns` is 1"),
        (APPLIED, 2, "tool_call_output_length", [10**7], "the last prompt has 10,002,115 tokens"),
        (PLAIN, 4, "event_type", "request_start", "event_type: must be"),
        (PLAIN, 2, "event.request.replay", ..., "event.request.replay: required"),
        (PLAIN, 4, "request.request_id", "req-2", 'request.request_id: "req-2" is the id at'),
        (PLAIN, 4, "request.replay.trace_block_size", 128, "request.replay.trace_block_size: is 128, but was 64"),
        (PLAIN, 4, "request.replay.input_length", 999, "request.replay.input_sequence_hashes: 999 tokens need 16"),
        (PLAIN, 4, "request.replay.input_sequence_hashes.0", 2.0**60, "request.replay.input_sequence_hashes[0]: must"),
        (AGENT, 2, "agent_context", ..., "agent_context: every request must have one, or none"),
    ],
)
def test_a_bad_row_has_its_line_and_field(tmp_path, name, line, path, value, message):
    error = refusal(written(tmp_path, edited(name, line, path, value)), **FLAGS_OF.get(name, {}))
    assert f"t.jsonl:{line}: {message}" in str(error)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        (V2, DISAGGREGATED, "a graph of requests runs only on aggregated workers"),
        (AGENT, {"replay_concurrency": 2}, "--replay-concurrency: cannot limit a graph"),
        (SESSIONS, DISAGGREGATED | {"trace_format": "mooncake-delta"}, "run only on aggregated workers"),
        (APPLIED, {}, "needs --replay-concurrency"),
        (OLDER, {"trace_format": "mooncake"}, "pass --trace-format agentic_mooncake"),
    ],
)
def test_an_unsupported_combination_has_its_reason(name, flags, message):
    error = refusal(sample(name), **flags)
    assert isinstance(error, UnsupportedError)
    assert message in str(error)


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (sample(PLAIN), {"trace_block_size": 512}, "the trace's block size is 64, not 512"),
        ([sample(SESSIONS)] * 2, {}, "must be one file"),
        (None, {}, "give a spec or a trace"),
        (None, {"input_tokens": 8}, "--output-tokens: required"),
        (None, SIZES, "needs exactly one of"),
        (None, SIZES | {"request_rate": 1.0, "replay_concurrency": 1}, "--request-rate: a synthetic workload needs"),
        (None, SIZES | {"request_rate": 1.0, "turns_per_session": 0}, "--turns-per-session: must be"),
        (None, SIZES | {"request_rate": 1.0, "shared_prefix_ratio": -0.5}, "--shared-prefix-ratio: must be"),
        (None, SIZES | {"request_rate": 1.0, "request_count": 10**12}, "the limit is 10,000,000"),
        (None, SIZES | {"request_rate": 1e-300}, "past the limit"),
    ],
)
def test_bad_options_are_named(source, flags, message):
    assert message in str(refusal(source, **flags))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"follows": {"request_id": "b"}}, 'requests[1].follows: "b" must be an earlier request'),
        ({"dependencies": [{"request_id": "a"}]}, "requests[0].play_id: required on every request of a graph"),
        ({"follows": {"request_id": "a", "extends_prompt": True}, "input_tokens": 10**7}, "would grow to 10,000,010"),
    ],
)
def test_written_links_are_checked(keys, message):
    [first] = spec()["requests"]
    assert message in str(refusal(spec() | {"requests": [first, first | {"id": "b"} | keys]}))


@pytest.mark.parametrize(
    ("source", "flags", "idle"),
    [
        (sample(V2), {"trace_block_size": 512}, "--trace-block-size"),
        (sample(PLAIN), {"trace_time_unit": "s"}, "--trace-time-unit"),
        (sample(SESSIONS), {"trace_shared_prefix_ratio": 0.5}, "--trace-shared-prefix-ratio"),
        (sample(SESSIONS), {"arrival_seed": 5}, "--arrival-seed"),
        (
            None,
            SIZES | {"request_rate": 1.0, "shared_prefix_ratio": 0.5, "num_prefix_groups": 0},
            "--shared-prefix-ratio",
        ),
        (None, SIZES | {"request_rate": 1.0, "inter_turn_delay_ms": 5.0}, "--inter-turn-delay-ms"),
        (None, SIZES | {"replay_concurrency": 1, "arrival_seed": 7}, "--arrival-seed"),
    ],
)
def test_an_option_with_no_effect_draws_one_warning(source, flags, idle):
    [warning] = load_scenario(source, **flags).warnings
    assert warning.startswith(f"{idle}: has no effect")


@pytest.mark.parametrize(
    ("line", "path", "value", "message", "delays"),
    [
        (
            3,
            "request.request_received_ms",
            1780000000400,
            "1 request overlapped",
            [[(320, "dispatch")], [(80, "dispatch")]],
        ),
        (2, "agent_context.parent_session_id", "gone", "1 session whose parent", [[], [(30, "completion")]]),
    ],
)
def test_a_recording_that_dynamo_refuses_is_replayed_as_it_happened(tmp_path, line, path, value, message, delays):
    rows = edited(AGENT, line, path, value)
    del rows[2]["agent_context"]["parent_session_id"]
    scenario = load_scenario(written(tmp_path, rows))
    assert (message in scenario.origin, scenario.warnings) == (True, ())
    assert [[d[1:] for d in r.dependencies] for r in scenario.requests if r.session_id == "sub"] == delays
