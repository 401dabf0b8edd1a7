import json
import re
import shlex

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.errors import TargetError
from harness.events.files import log_lines, write_log
from harness.targets.offline import OfflineTarget
from tests.unit.checks.logs import AGG, changed, doubled

ITSELF = "--target", "offline", "--against", "offline"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_log(AGG, "good.jsonl")
    write_log(doubled(AGG, "terminal"), "it's $bad.jsonl")
    write_log(changed(AGG, "token", "a", 1, t_ms=13.0), "early.jsonl")
    row = {"timestamp": 0, "input_length": 8, "output_length": 2, "hash_ids": [1]}
    (tmp_path / "trace.jsonl").write_text(json.dumps(row) + "\n")


def run(*arguments, **options):
    return CliRunner().invoke(cli, arguments, catch_exceptions=False, **options)


def assert_fails_and_reproduces(*arguments):
    result = run(*arguments)
    assert result.exit_code == 1
    program, *again = shlex.split(result.stdout.splitlines()[-1].removeprefix("Reproduce: "))
    assert (program, run(*again).stdout) == ("harness", result.stdout)
    return result.stdout


def test_check():
    assert run("check", "good.jsonl").stdout.startswith("PASS")
    assert run("check", "-", input="".join(log_lines(AGG))).exit_code == 0
    assert "[ends-once], request a" in assert_fails_and_reproduces("check", "it's $bad.jsonl")


def test_diff():
    assert run("diff", "good.jsonl", "early.jsonl", "--level", "causal").exit_code == 0
    assert "t_ms is 14.0 in good.jsonl and 13.0 in early" in assert_fails_and_reproduces(
        "diff", "good.jsonl", "early.jsonl"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("check", "absent.jsonl"), "absent.jsonl: cannot read"),
        (("check", "trace.jsonl"), "trace.jsonl:1: not an event log"),
        (("diff", "-", "-"), "only one"),
        (("compare", "trace.jsonl", "--against", "ofline"), "Did you mean 'offline'"),
        (("compare", "trace.jsonl", "--against", "offline"), "--target is missing"),
    ],
)
def test_bad_input_exits_with_2(arguments, cause):
    result = run(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_the_replayer_is_compared_with_itself_only_on_request():
    with pytest.raises(harness.InputError, match="--target"):
        harness.compare("trace.jsonl", against="offline")
    result = run("compare", "trace.jsonl", *ITSELF)
    assert result.exit_code == 0
    assert re.match(r"PASS: judged 1 of 1 request by \d+ of \d+ rules; .* at the exact level", result.stdout)


def test_compare_reproduces_a_failure_with_all_its_flags(monkeypatch):
    monkeypatch.setattr(OfflineTarget, "run", lambda _self, _scenario: doubled(AGG, "terminal"))
    flags = ("--extra-engine-args", '{"block_size": 4}', "--num-workers", "2")
    output = assert_fails_and_reproduces("compare", "trace.jsonl", *ITSELF, *flags)
    assert """--num-workers 2 --extra-engine-args '{"block_size": 4}'""" in output


def test_compare_exits_with_3_if_a_target_cannot_run(monkeypatch):
    def crash(_self, _scenario):
        raise TargetError("it crashed")

    monkeypatch.setattr(OfflineTarget, "run", crash)
    assert run("compare", "trace.jsonl", *ITSELF).exit_code == 3


@pytest.mark.parametrize("name", ["check", "diff", "compare"])
def test_help_has_an_example(name):
    assert f"  harness {name} " in run(name, "--help").stdout
