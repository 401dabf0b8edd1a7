"""Past a limit of docs/reference/spec.md, the refusal states it. And a document reaches nothing but plain files."""

import gzip
import json
import os
import subprocess
import sys

import numpy
import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.conformance.golden import match_golden, write_golden
from harness.errors import InputError
from harness.spec.loading.documents import parse_document
from harness.util import text
from harness.util import text as unpacking
from tests.builders import aggregated
from tests.integration.plugin.support import case_text
from tests.integration.robustness.fuzzing import PROFILE, ROOT, cpu_limit

SPEC = aggregated([(0, 8, 2)], workers=2)
ROUTED = ("--router-mode", "kv_router")
TAKES = {
    "spec": lambda path: ["replay", path("spec.yaml")],
    "case": lambda path: ["validate", path("a.case.yaml")],
    "known": lambda path: ["validate", path("known.yaml", start=b"divergences: []\n")],
    "policy": lambda path: ["replay", "sound.json", *ROUTED, "--router-policy-config", path("queues.yaml")],
    "trace": lambda path: ["replay", path("trace.jsonl")],
    "log": lambda path: ["check", path("log.jsonl")],
    "recording": lambda path: ["calibrate", path("export.jsonl")],
}
DOCUMENTS = ["spec", "case", "known", "policy"]


def doubling(first, later):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {later.replace('X', f'*a{n}')}\n" for n in range(40))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sound.json").write_text(json.dumps(SPEC))


def refusal(*arguments, stdin=None):
    with cpu_limit():
        result = CliRunner().invoke(cli, arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code == 2, result.output
    return result.stderr


def refusal_of(kind, data, pack=bytes):
    def path(name, start=b""):
        with open(name, "wb") as file:
            file.write(pack(start + data))
        return name

    return refusal(*TAKES[kind](path))


@pytest.mark.parametrize("kind", DOCUMENTS)
@pytest.mark.parametrize(
    ("written", "message"),
    [
        pytest.param(doubling("[1]", "[X, X]"), "aliases written out: the limit for YAML is 4,000,000", id="aliases"),
        pytest.param(doubling("{x: 1}", "{<<: [X, X]}"), "aliases written out", id="merges"),
        pytest.param(f"a: &a {'x' * 4000}\nb: [{'*a,' * 1000}]", "aliases written out", id="text"),
        pytest.param("a: " + "1" * 4_000_000, "too long: the limit for YAML is 4,000,000", id="length"),
        pytest.param("a: " + "[" * 64 + "]" * 64, "the limit is 64 levels", id="nesting"),
        pytest.param("a: !!python/object/apply:os.mkdir [ran]", "os.mkdir is not allowed", id="call"),
        pytest.param("a: !!python/object/new:os.mkdir {args: [ran]}", "os.mkdir is not allowed", id="object"),
        pytest.param("a: !include sound.json", "!include is not allowed", id="include"),
    ],
)
def test_yaml(kind, written, message):
    assert message in refusal_of(kind, written.encode())
    assert not os.path.exists("ran")


@pytest.mark.parametrize("file", ["a.json", "a.yaml"])
def test_nesting_may_reach_the_limit(file):
    def nested(levels):
        return parse_document("a: " * (file == "a.yaml") + "[" * levels + "]" * levels, file)

    most = 64 - (file == "a.yaml")
    assert nested(most).data
    with pytest.raises(InputError, match="64 levels"):
        nested(most + 1)


@pytest.mark.parametrize(("file", "form"), [("a.json", '{\n"a": "X"}'), ("a.yaml", '\na: "X"')])
def test_an_escape_must_be_a_whole_character(file, form):
    assert parse_document(form.replace("X", r"\ud83d\ude00\\ud800"), file).data == {"a": "\U0001f600\\ud800"}
    with pytest.raises(InputError, match=f"{file}:2: .*without its pair"):
        parse_document(form.replace("X", r"\ud83d"), file)


def test_a_word_that_starts_like_nan_is_named():
    with pytest.raises(InputError, match=r"a\.json:1: a: must be a finite number, not NaN0"):
        parse_document('{"a": NaN0}', "a.json")


@pytest.mark.parametrize("field", ["bytes_per_token", "tokens"])
def test_a_count_in_a_log(field):
    log = (ROOT / "golden/handoff/lifecycle.vllm.full_prompt.jsonl").read_text()
    log = log.replace(f'"{field}":', f'"{field}":{10**400}')
    assert f"{field}: expected at most 9,223,372,036,854,775,807" in refusal_of("log", log.encode())


@pytest.mark.parametrize("kind", TAKES)
def test_decompression(kind, monkeypatch):
    monkeypatch.setattr(unpacking, "ANY_EXPANSION_BYTES", 100_000)
    assert "limit of 200 times its size" in refusal_of(kind, b" " * 5_000_000, gzip.compress)


def test_a_trace_that_packs_as_real_ones_do_may_be_of_any_size(monkeypatch, tmp_path):
    monkeypatch.setattr(unpacking, "ANY_EXPANSION_BYTES", 0)
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 100)
    rows = [f'{{"timestamp": {number}, "input_length": 512, "output_length": 16}}' for number in range(20_000)]
    (tmp_path / "a.gz").write_bytes(gzip.compress("\n".join(rows).encode()))
    assert list(text.read_lines("a.gz")) == rows


@pytest.mark.parametrize("kind", TAKES)
def test_the_size_of_a_file_or_a_line(kind, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 1000)
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 1000)
    assert "the limit is 1,000 " in refusal_of(kind, b"x" * 1001)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")
@pytest.mark.parametrize(
    ("cap", "arguments", "message"),
    [
        (2_000_000, "check /dev/zero", "/dev/zero:1: the line is too long: the limit is 250,000,000 characters"),
        (300_000, "check /dev/zero", "out of memory"),
    ],
    ids=["limit", "memory"],
)
def test_under_a_memory_cap(cap, arguments, message):
    command = ["sh", "-c", f'ulimit -v {cap}; exec "$0" -m harness {arguments}', sys.executable]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.startswith(f"error: {message}")) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"decode_itl": numpy.zeros(2**21)}, "the limit is 16 MiB unpacked"),
        ({"decode_itl": numpy.zeros((10**12, 0))}, "the shape (1000000000000, 0)"),
        ({"decode_itl": numpy.array([print], dtype=object)}, "not an NPZ file of numbers"),
        ({"prefill_ttft_ms": [1, 1e308]}, "past the limit of 1e+15 ms"),
        ({"prefill_isl": [0, 5e-324]}, "less than 1e-09 apart"),
    ],
)
def test_profiles(arrays, message):
    numpy.savez_compressed("p.npz", **PROFILE | arrays)
    assert message in refusal("replay", "sound.json", "--extra-engine-args", '{"planner_profile_data": "p.npz"}')


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input-tokens 10000001", "at most 10,000,000"),
        ("--output-tokens 1000000000000", "at most 10,000,000"),
        ("--request-count 10000001", "the limit is 10,000,000"),
        ("--request-count 10000 --turns-per-session 10000", "the limit is 10,000,000"),
        (
            "--input-tokens 10000000 --request-count 10000 --shared-prefix-ratio 0.00001 --num-prefix-groups 2",
            "hash ids; the limit is 100,000,000",
        ),
        ("--num-workers 10001", "at most 10,000"),
        ('--num-workers 10000 --extra-engine-args {"dp_size":11}', "the limit is 100,000"),
        ('--num-workers 10000 --extra-engine-args {"block_size":65536}', "the limit is 50,000,000"),
    ],
)
def test_generated_workloads_and_fleets(flags, message):
    small = "--input-tokens 4 --output-tokens 1 --request-count 1 --request-rate 1"
    assert message in refusal("replay", *small.split(), *flags.split())


@pytest.mark.parametrize(
    "written", ['{"Timestamp": 1}\n"' + '\\"' * 100_000, "a," * 40 + ":"], ids=["quotes", "commas"]
)
def test_no_search_takes_long_over_a_damaged_trace(written):
    assert "trace.jsonl" in refusal_of("trace", written.encode())


def test_a_repeated_axis_value_makes_no_more_work(tmp_path):
    axes = {"engine_type": ["vllm"] * 300, "timing_mode": ["full_prompt"] * 300}
    (tmp_path / "a.case.yaml").write_text(case_text(extra=f"axes: {axes}", handoff=True))
    assert "has a value twice" in refusal("validate", "a.case.yaml")


def naming(field, path):
    if field == "trace":
        return {"topology": SPEC["topology"], "trace": {"path": path}}
    if field == "policy":
        return SPEC | {"adapters": {"placement": {"provider": "kv_router", "config": {"router_policy_config": path}}}}
    return aggregated([(0, 8, 2)], timing_model={"type": field, "path": path})


@pytest.mark.parametrize("field", ["trace", "policy", "profile_file", "linear_file"])
@pytest.mark.parametrize("path", ["pipe", "/dev/null", "-", "a\0b"])
def test_a_spec_names_only_plain_files(field, path, tmp_path):
    os.mkfifo("pipe")
    (tmp_path / "spec.json").write_text(json.dumps(naming(field, path)))
    message = refusal("replay", "spec.json", stdin="not for the spec")
    assert ("is a device or a pipe" in message) == (path in ("pipe", "/dev/null"))
    assert message.startswith("error: spec.json:1: ")


def test_a_golden_that_is_a_pipe_is_neither_read_nor_written():
    os.mkfifo("pipe")
    assert "must be a file" in match_golden("pipe", "").mismatch
    with pytest.raises(InputError, match="must be a file"):
        write_golden("pipe", "")


def test_a_spec_chooses_no_target_and_no_plug_in():
    run = harness.replay(SPEC | {"target": "command:mkdir ran", "target_python": "./ran"})
    assert (run.summary["target"], os.path.exists("ran"), len(run.warnings)) == ("offline", False, 2)
    for adapter in ("placement", "scaling"):
        spec = SPEC | {"adapters": {adapter: {"provider": "os:getcwd"}}}
        assert f"adapters.{adapter}.provider: must be" in refusal("replay", "-", stdin=json.dumps(spec))
