"""What `docs/simulating.md` promises to someone who comes from Dynamo."""

import inspect
import re
from functools import reduce
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.cli.replay import command
from harness.spec.flags import FLAGS, FOREIGN_OPTIONS
from harness.spec.replay import Capture
from tests.unit.spec.support import DISAGGREGATED, refusal, request, spec

MANUAL = (Path(__file__).parents[3] / "docs/simulating.md").read_text(encoding="utf-8")
SECTION = MANUAL.split("\n## Coming from Dynamo\n")[1].split("\n## ")[0]
ROWS = re.findall(r"^\| (.*) \| (.*) \|$", SECTION, re.MULTILINE)
OURS = " ".join(ours for _, ours in ROWS)
KEYWORDS = {*FLAGS, *inspect.signature(harness.replay).parameters}


def flags_in(text):
    return set(re.findall(r"--[a-z][a-z0-9-]+", text))


def flags_that_are(verdict):
    return sorted(flag for theirs, ours in ROWS if ours.startswith(verdict) for flag in flags_in(theirs))


def test_every_flag_given_as_ours_exists():
    shown = {flag for option in command.params if not getattr(option, "hidden", False) for flag in option.opts}
    same = set(flags_that_are("The same"))
    assert len(same) > 30
    assert same | flags_in(OURS) - {"--benchmark-granularity"} <= shown
    assert {flag[2:].replace("-", "_") for flag in same} - KEYWORDS == {"report_json", "report_jsonl"}


@pytest.mark.parametrize(
    ("pattern", "exists"),
    [
        (r"`harness (\w+)", lambda name: name in cli.list_commands(click.Context(cli))),
        (r"`harness\.([\w.]+)", lambda name: reduce(getattr, name.split("."), harness)),
        (r"(\w+)=", KEYWORDS.__contains__),
        (r"`capture\.(\w+)", Capture.model_fields.__contains__),
    ],
    ids=["commands", "functions", "keywords", "capture"],
)
def test_every_name_given_as_ours_exists(pattern, exists):
    names = re.findall(pattern, OURS)
    assert names
    assert [name for name in names if not exists(name)] == []


def test_every_option_of_the_installed_dynamo_has_a_row():
    core = pytest.importorskip("dynamo._core", reason="needs the `dynamo` extra")
    functions = core.run_mocker_trace_replay, core.run_mocker_synthetic_trace_replay
    options = {name for function in functions for name in inspect.signature(function).parameters}
    listed = {name.replace("-", "_") for theirs, _ in ROWS for name in re.findall(r"`(?:--)?([\w-]+)`", theirs)}
    assert (options | set(FOREIGN_OPTIONS)) - listed == {"trace_files"}


def test_a_refused_flag_is_answered_by_name():
    refused = flags_that_are("Refused")
    assert len(refused) == 15
    for flag in refused:
        result = CliRunner().invoke(cli, ["replay", "-", flag, "1"], input=str(spec()))
        assert result.exit_code == 2
        assert result.stderr.startswith(f"error: {flag}: the router's AIConfigurator model is not supported")


def test_the_replay_mode_and_the_planners_model_options():
    assert harness.replay(spec(), replay_mode="offline").warnings == []
    assert "--target live" in str(refusal(spec(), replay_mode="online"))
    [warning] = harness.replay(spec(), benchmark_granularity=8).warnings
    assert warning.startswith("--benchmark-granularity: has no effect")


def test_a_wrapped_spec_is_refused_with_advice():
    assert "as `trace` or `synthetic`" in str(refusal({"spec": spec(), "traffic": {}}))


@pytest.mark.parametrize(
    ("keys", "field"),
    [
        ({"engine": {"decode": {"dp_size": 0}}}, "engine.decode.dp_size"),
        ({"requests": [request(metadata=[])]}, "requests[0].metadata"),
        ({"topology": DISAGGREGATED, "requests": [request(dp_rank=1)]}, "requests[0].dp_rank"),
    ],
)
def test_bad_values_that_dynamo_overlooks_are_named(keys, field):
    assert str(refusal(spec(**keys))).startswith(field)
