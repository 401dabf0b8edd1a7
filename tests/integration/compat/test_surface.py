"""The public surface. A line may be added to these snapshots; one that changes or goes breaks a user's program."""

import inspect
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import _replay_harness_plugin
import harness
import harness.testing
from harness import errors, schemas
from harness.cli import cli
from harness.spec.flags import FLAGS
from harness.targets import registry
from tests.builders import aggregated

SPEC = aggregated([(0, 8, 2)])
# Users receive these and never make one, so their constructors are ours to change.
ONLY_RECEIVED = {"Finding", "HandoffReport", "PlacementRequest", "Replay", "Run", "Verdict", "WorkerArtifacts"}
SHARING_FLAGS = ("replay", "compare", "sweep", "validate")


def signature(function):
    """Without annotations, whose spelling depends on the version of Python."""
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def set_on_instances(cls):
    class Policy(harness.PlacementPolicy):
        place = None

    makers = {
        harness.InputError: lambda: harness.InputError("wrong"),
        harness.PlacementPolicy: lambda: Policy(harness.PoolInfo("agg", 4, 1, 64)),
        harness.Replay: lambda: harness.replay(SPEC),
        harness.WorkerArtifacts: lambda: harness.worker_artifacts(SPEC),
    }
    return vars(makers[cls]()) if cls in makers else {}


def describe(name, thing):
    if not inspect.isclass(thing):
        return signature(thing)
    members = {**vars(thing), **set_on_instances(thing)}
    members |= dict.fromkeys(field.name for field in fields(thing)) if is_dataclass(thing) else {}
    lines = sorted(
        key + (signature(value) if inspect.isfunction(value) else "")
        for key, value in members.items()
        if not key.startswith("_") or key in ("__bool__", "__str__")
    )
    if name not in ONLY_RECEIVED and {"__init__", "__new__"} & vars(thing).keys():
        lines.append(f"made with {signature(thing)}")
    lines += [f"is a {base.__name__}" for base in thing.__bases__ if base.__name__ in [*harness.__all__, "tuple"]]
    return lines + [f"must define {method}" for method in sorted(getattr(thing, "__abstractmethods__", ()))]


@pytest.mark.parametrize("module", [harness, harness.testing], ids=lambda module: module.__name__)
def test_exports(module, snapshot):
    assert [name for name in dir(module) if not name.startswith("_")] == sorted(module.__all__)
    assert {name: describe(name, getattr(module, name)) for name in module.__all__} == snapshot


def test_what_users_receive_without_importing_it(snapshot):
    assert {"an item of InputError.problems": [field.name for field in fields(errors.Problem)]} == snapshot


def test_keyword_flags(snapshot):
    assert sorted(FLAGS) == snapshot


@pytest.mark.parametrize("private", ["at", "objects"])
def test_the_arguments_of_the_loader_are_not_flags(private):
    with pytest.raises(harness.InputError, match=f"unknown option `{private}`"):
        harness.replay(SPEC, **{private: ()})


def usage(parameter):
    is_option = isinstance(parameter, click.Option)
    words = [*parameter.opts, *parameter.secondary_opts] if is_option else ["argument"]
    if choices := getattr(parameter.type, "choices", None):
        words.append(f"[{'|'.join(choices)}]")
    elif is_option and not parameter.is_flag:
        words.append("VALUE")
    if type(parameter.default) in (str, int, float):
        words.append(f"default={parameter.default}")
    traits = {"repeated": parameter.multiple or parameter.nargs == -1, "required": parameter.required}
    return " ".join(words + [trait for trait, holds in traits.items() if holds])


def test_commands(snapshot):
    context = click.Context(cli)
    commands = {"harness": cli} | {name: cli.get_command(context, name) for name in cli.list_commands(context)}
    # The hidden flags are Dynamo's, and are there to be refused or ignored with a reason.
    lines = {name: [usage(p) for p in c.params if not getattr(p, "hidden", False)] for name, c in commands.items()}
    shared = {line for line in lines["replay"] if line[0] == "-" and all(line in lines[n] for n in SHARING_FLAGS)}
    for name in SHARING_FLAGS:
        lines[name] = [line for line in lines[name] if line not in shared]
    lines[", ".join(SHARING_FLAGS)] = shared
    assert {name: sorted(own) for name, own in lines.items()} == snapshot


def test_pytest_options(snapshot):
    lines = []

    class Parser:
        def getgroup(self, *_):
            return self

        def addoption(self, *names, action="store", choices=(), **_):
            lines.append(" ".join([*names, action, *choices]))

        def addini(self, name, _, type):
            lines.append(f"setting {name} {type}")

    _replay_harness_plugin.pytest_addoption(Parser())
    assert sorted(lines) == snapshot


def test_names_and_exit_statuses(snapshot):
    sources = "".join(path.read_text(encoding="utf-8") for path in Path(harness.__file__).parent.rglob("*.py"))
    exported = {name: getattr(errors, name) for name in harness.__all__ if hasattr(errors, name)}
    assert {
        "environment variables": sorted(set(re.findall(r'"(HARNESS_[A-Z_]+)"', sources))),
        "entry point group": registry.ENTRY_POINTS,
        "targets": sorted(registry.TARGETS),
        "schemas": sorted(schemas.NAMES),
        "exit statuses": {name: error.exit_status for name, error in exported.items()},
    } == snapshot


def test_commands_exit_with_those_statuses(tmp_path):
    stored = Path(__file__).with_name("v1")
    commands = [
        ["check", stored / "events.jsonl"],
        ["diff", stored / "events.jsonl", stored / "golden.jsonl"],
        ["check", stored / "spec.yaml"],
        ["replay", stored / "spec.yaml", f"--target=command:{tmp_path / 'absent'}"],
    ]
    assert [CliRunner().invoke(cli, list(map(str, words))).exit_code for words in commands] == [0, 1, 2, 3]
