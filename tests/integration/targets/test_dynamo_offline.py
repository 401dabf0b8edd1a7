import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
import venv
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import harness
from harness.errors import MissingTargetError, TargetError, UnsupportedError
from harness.rule_sets import ENGINE_TYPES
from harness.targets.base import TargetOptions
from harness.targets.dynamo.replay.client import Limits, Outcome, ReplayRunner
from harness.targets.dynamo.replay.offline import DynamoOfflineTarget, _Replays
from harness.targets.environments import folder_of
from harness.targets.registry import find_target
from harness.util.package_data import built_in
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO_1_6
from tests.oracles.parity.support import aggregated, assert_same_summary, needs_dynamo, translated

FLAT = {"type": "fixed", "prefill_ms": 10, "decode_ms": 2}
TRANSFER = {"kv_transfer_bytes_per_token": 1_000_000, "kv_transfer_bandwidth": 1}
ONE_POOL = {"kind": "aggregated", "workers": {"initial_workers": 1}}
TWO_POOLS = {"kind": "disaggregated", "prefill": {"initial_workers": 1}, "decode": {"initial_workers": 1}}
ROOMY = Limits(cpu_s=600, wall_s=600, memory_bytes=2**32)


def spec(rows, topology=ONE_POOL, rank=None, **top):
    """Rows are (arrival, prompt length, output length), then hash ids or other keys. They are named a, b, c, ..."""
    requests = [
        {"id": chr(ord("a") + n), "arrival_time_ms": t, "input_tokens": prompt, "output_tokens": output}
        | (rest if isinstance(rest, dict) else {"hash_ids": rest})
        for n, (t, prompt, output, rest) in enumerate(rows)
    ]
    rank = {"rules": DYNAMO_1_6, "block_size": 4, "num_gpu_blocks": 16, "timing_model": FLAT} | (rank or {})
    return {"topology": topology, "engine": {"rank": rank}, "trace_block_size": 4, "requests": requests, **top}


def scenario(*args, **kwargs):
    return load_scenario(spec(*args, **kwargs))


def story(log, request):
    return [(event["t_ms"], event["kind"]) for event in log.events if event.get("request") == request]


def column(target, scenario, key):
    return {row["request_id"]: row[key] for row in target.report(scenario)[1]}


# A lone request whose draft tokens never fit: Dynamo preempts and readmits it for ever.
ENDLESS = spec([(0, 4, 5, [1])], rank={"num_gpu_blocks": 2, "aic_nextn": 1, "aic_nextn_accept_rates": "0"})


@pytest.fixture(scope="module")
def dynamo():
    with DynamoOfflineTarget() as target:
        yield target


@needs_dynamo
class TestLog:
    def test_a_preempted_request(self):
        log = find_target("dynamo-offline").run(scenario([(0, 4, 7, [1]), (0, 4, 7, [2])], rank={"num_gpu_blocks": 4}))
        at = {"request": "b", "pool": "agg", "worker": 0}
        assert [event for event in log.events if event["request"] == "b"] == [
            {"t_ms": 0, "kind": "arrived", "request": "b", "input_length": 4, "requested_output_length": 7},
            {"t_ms": 0, "kind": "placed", **at},
            {"t_ms": 0, "kind": "admitted", **at, "reused_input_tokens": 0},
            {"t_ms": 10, "kind": "first_token", **at},
            {"t_ms": 22, "kind": "admitted", **at, "reused_input_tokens": 4},
            {"t_ms": 26, "kind": "terminal", "request": "b", "status": "completed", "output_length": 7},
        ]
        assert (log.header["target"], log.header["target_version"]) == ("dynamo-offline", "1.6.1")
        assert log.header["observes"].keys() == {event["kind"] for event in log.events} | {"stalled"}

    @pytest.mark.parametrize(
        ("backend", "expected"),
        [
            (
                "vllm",
                "0 arrived, 0 placed, 0 admitted, 10 source_held, 10 placed, 10 destination_reserved, "
                "18 destination_activated, 18 source_released, 18 admitted, 20 first_token, 24 terminal",
            ),
            (
                "sglang",
                "0 arrived, 0 placed, 0 destination_reserved, 0 placed, 0 admitted, 10 source_held, "
                "18 destination_activated, 18 source_released, 18 admitted, 20 first_token, 24 terminal",
            ),
        ],
    )
    def test_a_handoff(self, dynamo, backend, expected):
        log = dynamo.run(scenario([(0, 8, 3, [1, 2])], TWO_POOLS, TRANSFER | {"backend": backend}))
        assert ", ".join(f"{t:g} {kind}" for t, kind in story(log, "a")) == expected

    def test_a_request_cut_short_keeps_its_events_up_to_the_limit(self, dynamo):
        cut = scenario([(0, 4, 2, [1]), (1, 4, 9, [2]), (99, 4, 1, [3])], max_sim_time_ms=30)
        log = dynamo.run(cut)
        assert story(log, "b") == [(1, "arrived"), (1, "placed"), (10, "admitted"), (22, "first_token")]
        assert story(log, "c") == []
        assert column(dynamo, cut, "terminal_time_ms") == {"a": 22}

    def test_an_abort_is_a_stall_that_names_the_stuck_request(self, dynamo):
        stuck = scenario([(0, 4, 1, [1]), (50, 4, 6, [2])], rank={"num_gpu_blocks": 2})
        *_, ended, stalled = dynamo.run(stuck).events
        assert (ended["kind"], ended["request"]) == ("terminal", "a")
        assert (stalled["kind"], stalled["requests"]) == ("stalled", ["b"])
        assert "effect-free zero-duration pass" in stalled["reason"]
        with pytest.raises(TargetError, match="effect-free zero-duration pass"):
            dynamo.report(stuck)


@needs_dynamo
class TestTranslation:
    def test_rows_that_tie_on_everything_keep_their_ids(self, dynamo):
        reused = column(dynamo, scenario([(0, 9, 1, [n // 2, 7, 8]) for n in range(4)]), "reused_input_tokens")
        assert reused == {"a": 0, "b": 8, "c": 0, "d": 8}

    @pytest.mark.parametrize("top", [{}, {"max_in_flight": 2}, {"max_sim_time_ms": 45}], ids=str)
    @pytest.mark.parametrize("topology", [ONE_POOL, TWO_POOLS], ids=["aggregated", "disaggregated"])
    def test_naming_the_rows_changes_nothing(self, dynamo, topology, top):
        named = scenario([(3 * n, 8, 2 + n, [1, n]) for n in range(6)], topology, TRANSFER, **top)
        summary, rows = dynamo.report(named)
        child = ReplayRunner(None)
        try:
            plain = child.replay(translated(named).plain_job(), ROOMY)
        finally:
            child.close()
        assert_same_summary(summary, plain.summary)
        unnamed = dict.fromkeys(("request_id", "session_id", "turn_index", "uuid"))
        assert [row | unnamed for row in rows] == sorted(
            (row | unnamed for row in plain.rows), key=lambda row: row["requested_output_length"]
        )

    @pytest.mark.parametrize(
        ("topology", "backend", "first_token"),
        [(ONE_POOL, "vllm", 10), (ONE_POOL, "trtllm", 10), *((TWO_POOLS, backend, 12) for backend in ENGINE_TYPES)],
    )
    def test_a_late_start_is_not_shifted(self, dynamo, topology, backend, first_token):
        tripled = {key: value if key == "kind" else {"initial_workers": 3} for key, value in topology.items()}
        summary, rows = dynamo.report(scenario([(100, 4, 1, [0]), (200, 4, 1, [0])], tripled, {"backend": backend}))
        assert [(row["first_token_ms"], row["decode_worker_idx"]) for row in rows] == [
            (100 + first_token, 0),
            (200 + first_token, 1),
        ]
        assert (summary["num_requests"], summary["duration_ms"]) == (2, 200 + first_token)

    def test_arrival_times_keep_every_bit(self, dynamo):
        draw = random.Random(1)
        times = sorted(
            [0.0, 9177.761004041995, 1e-3 / 3, *(draw.uniform(0, 10**n) for n in range(1, 7) for _ in range(40))]
        )
        late = scenario([(t, 1, 0, {"id": str(t)}) for t in times])
        assert list(column(dynamo, late, "arrival_time_ms").values()) == times

    def test_token_ids_match_between_prompts_and_outputs(self, dynamo):
        rows = [
            (0, 4, 5, {"input_token_ids": [90, 80, 70, 60], "output_token_ids": [3, 2, 1, 0, 9]}),
            (50, 9, 1, {"input_token_ids": [90, 80, 70, 60, 3, 2, 1, 0, 5]}),
            (100, 9, 1, {"input_token_ids": [90, 80, 70, 60, 3, 2, 1, 4, 5]}),
        ]
        assert column(dynamo, scenario(rows), "reused_input_tokens") == {"a": 0, "b": 8, "c": 4}

    def test_prompts_given_by_length_share_nothing(self, dynamo):
        rows = [(0, 9, 1, [0, 0, 0]), (50, 9, 1, {}), (100, 9, 1, {})]
        assert column(dynamo, scenario(rows), "reused_input_tokens") == {"a": 0, "b": 0, "c": 0}


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        (spec([]), "no requests"),
        (spec([(0, 0, 1, {})]), "empty prompt"),
        (spec([(0, 4, 1, {"dp_rank": 1})]) | {"engine": {"dp_size": 2}}, "dp_rank"),
        (spec([(0, 4, 1, {})], TWO_POOLS | {"handoff_latency_ms": 5}), "handoff_latency_ms"),
        (spec([(0, 4, 1, {})], TWO_POOLS) | {"engine": {"decode": {"rank": {"block_size": 8}}}}, "block_size"),
        (spec([(5, 4, 1, {})], rank={"backend": "sglang"}), "first arrival"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_dynamo_cannot_express_is_refused_with_the_reason(document, reason):
    with pytest.raises(UnsupportedError, match=reason):
        DynamoOfflineTarget().run(load_scenario(document))


class TestInterpreter:
    def run_under(self, python):
        DynamoOfflineTarget(TargetOptions(python=str(python))).run(scenario([(0, 4, 1, [1])]))

    def test_one_without_dynamo_gets_advice(self, tmp_path):
        venv.create(tmp_path, symlinks=True)
        with pytest.raises(TargetError, match=r"(?s)No module named 'dynamo'.*--target-python.*harness setup dynamo$"):
            self.run_under(tmp_path / "bin" / "python")

    def test_the_one_of_harness_setup_stands_in_if_ours_lacks_dynamo(self, tmp_path, monkeypatch):
        monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr("harness.targets.system_process.distributions", lambda name: [])
        python = folder_of("dynamo") / "bin" / "python"
        python.parent.mkdir(parents=True)
        python.write_text("#!/bin/sh\nexit 7\n")
        python.chmod(0o755)
        (folder_of("dynamo") / "complete").touch()
        with pytest.raises(TargetError, match=f"{python} ended with status 7"):
            DynamoOfflineTarget().run(scenario([(0, 4, 1, [1])]))

    def test_one_that_is_missing(self, tmp_path):
        with pytest.raises(TargetError, match=r"cannot run .*nowhere: No such file"):
            self.run_under(tmp_path / "nowhere")

    def test_one_that_crashes_is_quoted(self, tmp_path):
        broken = tmp_path / "python"
        broken.write_text("#!/bin/sh\necho out of order >&2\nexit 7\n")
        broken.chmod(0o755)
        with pytest.raises(TargetError, match=r"(?s)status 7.*out of order"):
            self.run_under(broken)


@needs_dynamo
class TestEndlessRuns:
    def test_a_spin_is_a_stall_and_the_next_run_works(self, dynamo):
        roomy = spec([(0, 4, 2, [1]), (0, 8, 2, [2, 3])], TWO_POOLS, TRANSFER | {"backend": "sglang"})
        tight = roomy | {
            "engine": roomy["engine"] | {"decode": {"rank": roomy["engine"]["rank"] | {"num_gpu_blocks": 3}}}
        }
        (stalled,) = dynamo.run(load_scenario(tight)).events
        assert (stalled["kind"], stalled["requests"]) == ("stalled", ["a", "b"])
        assert "processor time" in stalled["reason"]
        assert column(dynamo, load_scenario(roomy), "terminal_status") == {"a": "completed", "b": "completed"}

    def test_the_users_time_limit_applies(self):
        (stalled,) = DynamoOfflineTarget(TargetOptions(timeout_s=0.05)).run(load_scenario(ENDLESS)).events
        assert stalled["reason"] == "Dynamo gave no result within 0.05 s"

    @pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
    def test_growing_memory_is_stopped(self):
        child = ReplayRunner(None)
        try:
            outcome = child.replay(translated(load_scenario(ENDLESS)).plain_job(), replace(ROOMY, memory_bytes=2**25))
        finally:
            child.close()
        assert "GiB of memory" in outcome.failure

    @pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
    @pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
    def test_nothing_outlives_the_harness(self, tmp_path, how):
        program = (
            "import json, signal, sys\n"
            "from harness.targets.base import TargetOptions\n"
            "from harness.targets.dynamo.replay.offline import DynamoOfflineTarget\n"
            "from harness.workload.scenario import load_scenario\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
            "DynamoOfflineTarget(TargetOptions(timeout_s=600)).run(load_scenario(json.loads(sys.argv[1])))"
        )
        command = [sys.executable, "-c", program, json.dumps(ENDLESS)]
        with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=subprocess.DEVNULL) as user:
            try:
                forks = eventually(lambda: [fork for child in children(user.pid) for fork in children(child)])
                family = children(user.pid) + forks
            finally:
                user.send_signal(how)
        eventually(lambda: not any(map(running, family)))
        assert list(tmp_path.iterdir()) == []


@needs_dynamo
def test_a_full_disk_is_not_blamed_on_dynamo():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    one_request = scenario([(0, 4, 1, [1])])
    # Room for the workload, but not for its row.
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(MissingTargetError, match="File too large"):
            DynamoOfflineTarget().run(one_request)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def eventually(probe):
    deadline = time.monotonic() + 60
    while not (found := probe()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def status(pid):
    """A process's state and parent, or None if it is gone."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return None
    return None if state == "Z" else (state, int(parent))


def running(pid):
    return status(pid) is not None


def children(pid):
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and (status(name) or (0, 0))[1] == pid]


@needs_dynamo
def test_its_report_has_dynamos_cost_under_a_time_limit_and_claims_no_preemption_count():
    spec = aggregated([(0, 4, 2), (1, 4, 9), (99, 4, 1)]) | {"max_sim_time_ms": 31}
    summary = harness.replay(spec, target="dynamo-offline").summary
    assert summary["decode_worker_seconds"] == pytest.approx(0.030)
    assert summary["preemptions"] is None


@pytest.mark.parametrize(
    ("ends", "kept"), [([5, 9, 9, 9], "r0 r1"), ([1, 5, 9, 9], "r0 r1 r2"), ([1] * 4, "r0 r1 r2 r3")]
)
def test_a_second_draw_of_a_closed_loop_has_all_that_it_lets_in(ends, kept):
    def second_draw(job):
        count = job.files["trace.jsonl"].count(b"\n")
        rows = [{"request_id": f"r{n}", "terminal_time_ms": ends[n]} for n in range(count)]
        return Outcome({"num_requests": count}, rows)

    router = {"adapters": {"placement": {"provider": "kv_router"}}, "max_in_flight": 1, "max_sim_time_ms": 5}
    routed = load_scenario(aggregated([(0, 4, 1, [1])] * 4, workers=2) | router)
    replays = _Replays(None, translated(routed), ROOMY)
    replays._named = second_draw
    rows, _ = replays.beyond_time_limit(Outcome({"num_requests": 2}, []), routed.spec)
    assert [row["request_id"] for row in rows] == kept.split()


@pytest.mark.parametrize(("arrived", "stalls"), [(3, True), (2, False)])
def test_the_rows_of_two_draws_are_not_mixed(arrived, stalls):
    def row(name, worker):
        return {"request_id": name, "decode_worker_idx": worker}

    cut = Outcome({"num_requests": arrived}, [row("a", 0)])
    longer = Outcome({"num_requests": arrived}, [row("a", 1), row("b", 0)])
    router = {"placement": {"provider": "kv_router"}}
    two = {"kind": "aggregated", "workers": {"initial_workers": 2}}
    routed = scenario([(0, 4, 1, [1])] * 3, topology=two, adapters=router, max_sim_time_ms=5)
    replays = _Replays(None, translated(routed), ROOMY)
    replays._named = lambda job: longer
    rows, outcome = replays.beyond_time_limit(cut, routed.spec)
    assert rows == outcome.rows == longer.rows
    assert ("dead end" in (outcome.failure or "")) == stalls


@needs_dynamo
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"unknown": 1}, "TypeError"),
        ({"extra_engine_args": {"engine": {"unknown": 1}}}, "unknown field"),
        ({"extra_engine_args": {"engine": {"block_size": 0}}}, "block_size"),
        ({"extra_engine_args": {"block_size": 4}}, "MockEngineArgs"),
        ({"num_workers": 0}, "worker"),
        ({"trace_format": "other"}, "trace_format"),
        ({"trace_files": ["absent.jsonl"]}, "failed to open"),
    ],
)
def test_a_call_that_dynamo_cannot_take_is_no_abort(change, words):
    job = translated(scenario([(0, 4, 1, [1])])).plain_job()
    with closing(ReplayRunner(None)) as child, pytest.raises(TargetError, match=f"cannot drive Dynamo.*{words}"):
        child.replay(replace(job, arguments=job.arguments | change), ROOMY)


@needs_dynamo
def test_a_time_limit_cuts_a_graph():
    graph = built_in("fixtures") / "workloads" / "graph.jsonl"
    limit_s = harness.replay(graph, trace_block_size=4).log.events[-1]["t_ms"] / 2000
    options = {"trace_block_size": 4, "max_sim_time_seconds": limit_s}
    assert harness.replay(graph, target="dynamo-offline", **options).log.events[-1]["kind"] == "time_limit"
    assert harness.compare(graph, against="dynamo-offline", **options)
