"""Terminals in other encodings, and systems on which not everything runs."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

from harness.cli import cli, main
from harness.errors import MissingTargetError
from harness.targets.system_process import missing_system
from harness.targets.table import RECIPES, TARGETS
from harness.util.systems import without_wheels
from tests.unit.spec.support import request, spec

NAME = "caf\N{LATIN SMALL LETTER E WITH ACUTE}-\N{CJK UNIFIED IDEOGRAPH-8BF7}"


@pytest.mark.parametrize("encoding", ["latin-1", "ascii"])
def test_standard_output_in_a_narrow_encoding(tmp_path, encoding):
    path = tmp_path / f"{NAME}.json"
    path.write_text(json.dumps(spec(requests=[request(id=NAME)])))

    def output(*words):
        environment = os.environ | {"PYTHONIOENCODING": encoding}
        return subprocess.run(
            [sys.executable, "-m", "harness", *words], env=environment, capture_output=True, check=True
        )

    assert b": ok" in output("validate", path).stdout
    assert json.loads(output("artifacts", path).stdout.decode("utf-8"))["requests"][0]["request_id"] == NAME


def test_windows_gets_one_line(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    result = CliRunner().invoke(cli, ["replay", "t.jsonl"])
    assert (result.exit_code, result.output.count("\n"), "WSL" in result.stderr) == (3, 1, True)


def test_a_system_without_sighup_still_starts(monkeypatch):
    monkeypatch.delattr("signal.SIGHUP")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("sys.argv", ["harness", "--help"])
    with pytest.raises(SystemExit, match="0"):
        main()


def test_a_bug_of_ours_does_not_exit_as_a_divergence(tmp_path):
    program = "import harness.api, harness.cli; harness.api.run = None; harness.cli.main()"
    words = ["replay", "--input-tokens=1", "--output-tokens=1", "--request-count=1", "--request-rate=1"]
    result = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert (result.returncode, "TypeError" in result.stderr) == (3, True)


@pytest.mark.parametrize("name", RECIPES)
def test_setup_on_macos_gets_one_line_and_builds_nothing(monkeypatch, tmp_path, name):
    monkeypatch.setattr("sys.platform", "darwin")
    result = CliRunner().invoke(cli, ["setup", name], env={"HARNESS_CACHE_DIR": str(tmp_path)})
    assert (result.exit_code, result.output.count("\n"), list(tmp_path.iterdir())) == (3, 1, [])
    assert "needs Linux" in result.stderr


@pytest.mark.parametrize("name", sorted(RECIPES.keys() & TARGETS))
def test_a_missing_system_on_macos_gets_one_line(monkeypatch, name):
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(MissingTargetError, match=r"^[^\n]*needs Linux[^\n]*$"):
        raise missing_system(TARGETS[name], sys.executable, "no such module")


@pytest.mark.parametrize(
    ("system", "machine", "minor", "has_wheel"),
    [
        ("linux", "x86_64", 11, True),
        ("linux", "aarch64", 14, True),
        ("linux", "x86_64", 15, False),
        ("linux", "ppc64le", 12, False),
        ("darwin", "x86_64", 12, False),
    ],
)
def test_the_extra_asks_for_dynamo_only_where_it_can_be_installed(monkeypatch, system, machine, minor, has_wheel):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    [requirement] = map(Requirement, project["optional-dependencies"]["dynamo"])
    facts = {"sys_platform": system, "platform_machine": machine, "python_version": f"3.{minor}"}
    assert requirement.marker.evaluate(facts) == has_wheel
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", system)
        patch.setattr("platform.machine", lambda: machine)
        patch.setattr("sys.version_info", (3, minor, 0))
        problem = without_wheels("dynamo")
    assert (problem is None) == has_wheel
