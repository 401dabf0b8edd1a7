"""What the `vllm-scheduler` target does without vLLM: refusals, and interpreters that misbehave."""

import sys

import pytest

from harness.errors import TargetError, UnsupportedError
from harness.targets.base import TargetOptions
from harness.targets.registry import find_target
from harness.targets.schedulers import vllm_runner as runner
from harness.workload.scenario import load_scenario

GREETS = """echo '{"harness": {"version": "9.9"}}'; read _; echo '{"harness": {"result": null}}'; read _"""


def run(python, rank=None, input_tokens=8, output_tokens=2, timeout_s=None):
    spec = {
        "topology": {"kind": "aggregated", "workers": {"initial_workers": 1}},
        "engine": {"rank": {"block_size": 4} | (rank or {})},
        "requests": [{"id": "r", "arrival_time_ms": 0, "input_tokens": input_tokens, "output_tokens": output_tokens}],
    }
    return find_target("vllm-scheduler", TargetOptions(str(python), timeout_s)).run(load_scenario(spec))


@pytest.fixture
def interpreter(tmp_path):
    def write(script):
        path = tmp_path / "python"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    return write


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rank": {"backend": "sglang"}}, "engine type sglang"),
        ({"rank": {"aic_nextn": 2}}, "`aic_nextn`"),
        ({"rank": {"preemption_mode": "fifo"}}, "`preemption_mode`"),
        ({"rank": {"max_model_len": 8}}, "max_model_len of 9 in the agg pool, but it is 8"),
        ({"rank": {"num_gpu_blocks": 2}}, "the memory allows only 9"),
        ({"rank": {"enable_chunked_prefill": False, "max_num_batched_tokens": 9}}, "the token budget, 9"),
        ({"output_tokens": 0}, "empty output"),
        ({"input_tokens": 0}, "empty prompt"),
    ],
)
def test_a_refusal_gives_its_reason_before_anything_starts(tmp_path, change, reason):
    with pytest.raises(UnsupportedError, match=reason):
        run(tmp_path / "absent", **change)


def test_an_interpreter_without_vllm_is_told_how_to_get_it(interpreter):
    with pytest.raises(TargetError, match="harness setup vllm-scheduler"):
        run(interpreter(f'exec {sys.executable} -S -E "$@"'))


def test_a_crash_shows_the_last_words_and_the_next_run_starts_afresh(interpreter):
    with pytest.raises(TargetError, match=r"(?s)status 7.*out of luck"):
        run(interpreter(f"{GREETS}; echo out of luck >&2; exit 7"))
    with pytest.raises(TargetError, match="status 8"):
        run(interpreter("exit 8"))


@pytest.mark.parametrize(
    ("script", "timeout_s", "reason"),
    [
        ("read _", 0.1, "no answer in 0.1 s"),
        ("""echo '{"harness": {"error": "KeyError"}}'; read _""", None, "KeyError"),
    ],
)
def test_a_hang_or_an_exception_is_a_stall(interpreter, script, timeout_s, reason):
    log = run(interpreter(f"{GREETS}; {script}"), timeout_s=timeout_s)
    assert log.header["target_version"] == "9.9"
    assert (log.events[-1]["kind"], log.events[-1]["requests"]) == ("stalled", ["r"])
    assert reason in log.events[-1]["reason"]


def test_an_error_of_the_adapter_is_no_finding(interpreter):
    with pytest.raises(TargetError, match=r"cannot drive vLLM 9\.9: TypeError"):
        run(interpreter(f"""{GREETS}; echo '{{"harness": {{"adapter_error": "TypeError"}}}}'; read _"""))


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (["/x/vllm/v1/core/sched/scheduler.py"], "error"),
        (["/x/vllm/v1/core/sched/scheduler.py", "/x/heapq.py"], "error"),
        (["/x/vllm/v1/core/sched/scheduler.py", runner.__file__], "adapter_error"),
        (["/x/vllm/sampling_params.py"], "adapter_error"),
        ([], "adapter_error"),
    ],
)
def test_only_the_schedulers_own_error_is_vllms(files, kind):
    def call():
        raise KeyError

    for file in reversed([runner.__file__, *files]):
        call = eval(compile("lambda: inner()", file, "eval"), {"inner": call})
    with pytest.raises(KeyError) as raised:
        call()
    assert list(runner.describe(raised.value)) == [kind]
