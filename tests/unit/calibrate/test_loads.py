"""The fit replays a recording under the load, and on the cluster, that the file gives."""

import pytest

import harness
from harness.errors import InputError
from harness.events.files import write_log
from harness.tools.calibrate.report import render
from harness.tools.calibrate.run import calibrate
from tests.unit.calibrate.support import ENGINE, TRUE, needs_scipy, varied, written
from tests.unit.workload.recordings import EPOCH_S, aiperf, guidellm, lists, served, sglang

pytestmark = needs_scipy


def run(**spec):
    return served(harness.replay(varied(**spec)).rows())


def assert_exact(found):
    assert found.fitted.latencies["e2e"].per_request < 1e-3
    assert found.fit.model.prefill_token_ms + found.fit.model.token_ms == pytest.approx(TRUE["token_ms"], rel=0.01)


def test_a_closed_loop_stays_one_in_the_fit(tmp_path):
    found = calibrate(written(tmp_path / "run", aiperf(run(max_in_flight=4))), extra_engine_args=ENGINE)
    assert_exact(found)
    assert "a closed loop of 4" in render(found)
    assert sum(request.follows is None for request in found.result.scenario.requests) == 4


def test_without_start_times_the_loop_must_be_given(tmp_path):
    path = written(tmp_path / "run", [lists(run(max_in_flight=4))])
    with pytest.raises(InputError, match="needs --replay-concurrency"):
        calibrate(path)
    assert_exact(calibrate(path, replay_concurrency=4, extra_engine_args=ENGINE))


def test_sglangs_server_info_gives_the_engine(tmp_path):
    info = {"page_size": 16, "max_total_num_tokens": 64_000, "max_running_requests": 8, "chunked_prefill_size": 1024}
    requests = run(max_in_flight=1, count=12, rank={"backend": "sglang", "sglang": {"chunked_prefill_size": 1024}})
    found = calibrate(written(tmp_path / "run", [sglang(requests, max_concurrency=1, server_info=info)]))
    assert_exact(found)
    assert "1 sglang worker, 4,000 blocks of 16, 8 requests and 1,024 tokens a pass\n" in render(found)


def test_guidellms_benchmarks_are_fitted_together(tmp_path):
    benchmarks = [
        guidellm(run(max_in_flight=1, count=10), {"type_": "synchronous"}),
        guidellm(run(seed=2), {"type_": "poisson", "rate": 6.7}, EPOCH_S + 100),
    ]
    path = written(tmp_path / "benchmarks.json", [{"benchmarks": benchmarks}])
    found = calibrate(path, extra_engine_args=ENGINE)
    assert_exact(found)
    assert found.fitted.requests + found.held_out.requests == 50
    assert len(calibrate(path, trace_run=1).recording.requests) == 10


def test_unfinished_requests_still_load_the_server(tmp_path):
    benchmark = guidellm(run(), {"type_": "poisson", "rate": 6.7})
    listed = benchmark["requests"]
    listed["incomplete"] = listed["successful"][1::4]
    del listed["successful"][1::4]
    found = calibrate(written(tmp_path / "run", [{"benchmarks": [benchmark]}]), extra_engine_args=ENGINE)
    assert_exact(found)
    assert found.recording.left_out == {"unfinished": 10}


def test_the_cluster_is_printed_with_its_ranks(tmp_path):
    spec = varied(count=12)
    spec["engine"]["dp_size"] = 2
    write_log(harness.replay(spec).log, tmp_path / "log")
    assert "1 vllm worker of 2 data-parallel ranks, each with" in render(calibrate(tmp_path / "log"))


def test_a_run_with_faults_is_refused(tmp_path):
    log = harness.replay(varied(count=4)).log
    log.events.append({"t_ms": log.events[-1]["t_ms"], "kind": "worker_lost", "pool": "agg", "worker": 0})
    write_log(log, tmp_path / "log")
    with pytest.raises(InputError, match="had faults"):
        calibrate(tmp_path / "log")
