"""What the `vllm-scheduler` target does without vLLM: refusals, and interpreters that misbehave."""

import sys

import pytest

from harness.errors import TargetError, UnsupportedError
from harness.targets.base import TargetOptions
from harness.targets.registry import find_target
from harness.targets.schedulers import runner_protocol, vllm_runner
from harness.targets.schedulers.vllm_model import Chunk, Memory, Text
from harness.workload.scenario import load_scenario

DONE = """read _; echo '{"harness": {"result": null}}'"""
GREETS = f"""echo '{{"harness": {{"version": "9.9"}}}}'; {DONE}; {DONE}; read _"""


def run(python, rank=None, input_tokens=8, output_tokens=2, timeout_s=None):
    spec = {
        "topology": {"kind": "aggregated", "workers": {"initial_workers": 1}},
        "engine": {"rank": {"block_size": 4, "rules": "vllm-0.36"} | (rank or {})},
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
        ({"rank": {"backend": "sglang", "rules": "sglang-1.0"}}, "engine type sglang"),
        ({"rank": {"aic_nextn": 2, "rules": "dynamo-1.5"}}, "aic_nextn"),
        ({"rank": {"preemption_mode": "fifo", "rules": "dynamo-1.5"}}, "preemption_mode"),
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
        ("""echo '{"harness": {"engine_error": "KeyError"}}'; read _""", None, "KeyError"),
    ],
)
def test_a_hang_or_an_exception_is_a_stall(interpreter, script, timeout_s, reason):
    log = run(interpreter(f"{GREETS}; {script}"), timeout_s=timeout_s)
    assert log.header["target_version"] == "9.9"
    assert (log.events[-1]["kind"], log.events[-1]["requests"]) == ("stalled", ["r"])
    assert reason in log.events[-1]["reason"]


def test_an_error_of_the_adapter_is_no_finding(interpreter):
    with pytest.raises(TargetError, match=r"does not know the interface of vLLM 9\.9: TypeError"):
        run(interpreter(f"""{GREETS}; echo '{{"harness": {{"adapter_error": "TypeError"}}}}'; read _"""))


def test_a_checkout_with_another_interface_is_named_and_is_no_finding(interpreter, tmp_path):
    for package in ("vllm", "torch"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    with pytest.raises(TargetError, match=r"does not know the interface of vLLM \(a checkout\).*ModelRegistry"):
        run(interpreter(f'PYTHONPATH={tmp_path} exec {sys.executable} -S "$@"'))


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (["/x/vllm/v1/core/sched/scheduler.py"], "engine_error"),
        (["/x/vllm/v1/core/sched/scheduler.py", "/x/heapq.py"], "engine_error"),
        (["/x/vllm/v1/core/sched/scheduler.py", vllm_runner.__file__], "adapter_error"),
        (["/x/heapq.py"], "adapter_error"),
        ([], "adapter_error"),
    ],
)
def test_only_an_error_in_its_own_code_is_the_engines(files, kind):
    def call():
        raise KeyError

    for file in reversed([vllm_runner.__file__, *files]):
        call = eval(compile("lambda: inner()", file, "eval"), {"inner": call})
    with pytest.raises(KeyError) as raised:
        call()
    assert list(runner_protocol.describe(raised.value, "/x/vllm/")) == [kind]


A, SAME_START, OTHER = (
    Text(name, tokens, 6, 4) for name, tokens in (("a", [*range(8)]), ("s", [0, 1, 2, 3, 9, 9]), ("b", [9] * 6))
)


@pytest.mark.parametrize(
    ("passes", "wrong"),
    [
        ([[Chunk(A, [1, 2], 0, 6)], [Chunk(A, [1, 2], 6, 7)], [Chunk(A, [1, 2], 6, 7)]], None),
        ([[Chunk(SAME_START, [1, 3], 4, 6), Chunk(A, [1, 2], 0, 6)]], None),
        (
            [[Chunk(A, [1, 2], 0, 6)], [Chunk(OTHER, [1, 3], 4, 6)]],
            "tokens 0 to 3 from block 1, which holds the KV of a",
        ),
        ([[Chunk(A, [1, 2], 4, 6)]], "nothing has been computed or loaded"),
        ([[Chunk(A, [1, 2], 0, 5)], [Chunk(A, [1, 2], 6, 7)]], "its KV only up to token 5"),
        ([[Chunk(A, [1, 2], 0, 6), Chunk(SAME_START, [1, 2], 4, 6)]], "block 2, which holds the KV of s"),
        ([[Chunk(A, [1, 2], 0, 8)], [Chunk(A, [2, 1], 7, 8)]], "block 1"),
        ([[Chunk(A, [1], 0, 6)]], "it has 1 blocks of 4"),
        ([[Chunk(A, [7], 0, 4)]], "while a transfer for c is filling it"),
    ],
)
def test_a_pass_must_find_the_kv_of_its_own_tokens(passes, wrong):
    reasons = []
    memory = Memory(4, lambda _, reason: reasons.append(reason))
    memory.loading[7] = "c"
    for chunks in passes:
        memory.run(chunks)
    assert wrong in reasons[0] if wrong else not reasons
