import os
import shlex
import subprocess
import sys
import zipfile

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from harness.cli import cli
from harness.conformance.cases import load_cells
from harness.conformance.items import _has_built_in_spec
from harness.schemas import schema_text
from harness.util.package_data import built_in
from tests.integration.plugin.support import hides


def init(*arguments):
    result = CliRunner().invoke(cli, ["init", *arguments])
    assert result.exit_code == 0, result.output
    return result.output


def test_the_first_case_passes(project):
    assert "pytest --conformance" in init()
    project.run().assert_outcomes(passed=2)


@pytest.mark.parametrize(("late_ms", "outcome"), [(0, {"passed": 1}), (1, {"failed": 1})])
def test_the_first_case_judges_a_simulator_that_reports_the_least(project, late_ms, outcome):
    def least(log):
        for kind in log.header["observes"].keys() - {"arrived", "first_token", "terminal"}:
            hides(kind)(log)
        log.events[-2]["t_ms"] += late_ms

    init()
    project.target("mine", least)
    project.run("fixtures", targets=["mine"]).assert_outcomes(**outcome)


def test_the_first_case_names_a_schema_that_editors_find(project):
    init()
    case = project.root / "fixtures/first.case.yaml"
    path = case.read_text().splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert (case.parent / path).read_text() == schema_text("case")


def test_the_next_step_goes_to_the_folder(project):
    assert "cd 'my repo' && pytest --conformance" in init("my repo")
    assert (project.root / "my repo/golden/first.vllm.jsonl").exists()


def test_a_users_case_is_kept_and_gets_no_golden_of_ours(project):
    case = project.write("fixtures/first.case.yaml", "mine")
    assert "kept fixtures/first.case.yaml" in init()
    assert (case.read_text(), project.goldens()) == ("mine", {})


def test_a_users_golden_is_kept(project):
    project.write("golden/first.vllm.jsonl", "mine")
    init()
    assert project.goldens() == {"first.vllm.jsonl": "mine"}


def test_the_adapter_and_its_workflow_work_as_written(project):
    advice = init("--adapter")
    workflow = YAML().load(project.root / ".github/workflows/conformance.yml")
    (command,) = (step["run"] for step in workflow["jobs"]["conformance"]["steps"] if "pytest" in step.get("run", ""))
    assert command.partition(" --junitxml")[0] in advice
    arguments = [*shlex.split(command)[1:], built_in("fixtures") / "any-engine/slots"]
    outcomes = project.pytest(*arguments).parseoutcomes()
    assert (outcomes["passed"] >= 10, "failed" in outcomes) == (True, False)
    assert "Conformance of toy-engine" in (project.root / "conformance.html").read_text()

    adapter = project.root / "adapter.py"
    with_a_bug = adapter.read_text().replace("== self.max_num_seqs", "> self.max_num_seqs")
    adapter.write_text(with_a_bug)
    assert "kept adapter.py" in init("--adapter")
    assert adapter.read_text() == with_a_bug
    project.pytest(*arguments, "-x").stdout.fnmatch_lines(["[[]max-num-seqs[]]*"])


def test_the_wheel_works_outside_the_checkout(tmp_path):
    def python(*arguments, cwd, **environment):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python(
        "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=built_in("fixtures").parent, HARNESS_COMPILE="0"
    )
    site, project = tmp_path / "site", tmp_path / "project"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    project.mkdir()
    installed = {"cwd": project, "PYTHONPATH": str(site)}

    python("-m", "harness", "init", "--adapter", **installed)
    assert (site / "harness/conformance/report/page.css").exists()
    assert "function drawTimeline" in python("-m", "harness", "view", "golden/first.vllm.jsonl", "-o", "-", **installed)
    for name in ("fixtures/first.case.yaml", "golden/first.vllm.jsonl"):
        (project / name).write_bytes((site / "harness/_data" / name).read_bytes())
    # A case that the checkout lacks shows that the built-in ones come from the wheel.
    flags = ["--conformance", "--conformance-target=offline", "--conformance-known=builtin", "-k", "first or wheel"]
    (site / "harness/_data/fixtures/only-in-wheel.case.yaml").write_text(
        (project / "fixtures/first.case.yaml").read_text()
    )
    (site / "harness/_data/golden/only-in-wheel.vllm.jsonl").write_text(
        (project / "golden/first.vllm.jsonl").read_text()
    )
    output = python("-m", "pytest", "-v", *flags, **installed)
    assert (site / "harness/_data/fixtures/known/dynamo-offline.yaml").exists()
    assert "builtin/first.case.yaml" not in output
    assert "builtin/only-in-wheel.case.yaml::vllm-offline PASSED" in output
    assert "\nfixtures/first.case.yaml::vllm-offline PASSED" in output


def test_a_first_case_of_any_release_does_not_describe_a_server(tmp_path):
    def is_ours():
        return _has_built_in_spec(case, load_cells(case)[0])

    init(str(tmp_path))
    case = tmp_path / "fixtures/first.case.yaml"
    case.write_text("".join(line for line in case.read_text().splitlines(True) if "rules" not in line))
    assert is_ours()
    case.write_text(case.read_text().replace("num_gpu_blocks: 16", "num_gpu_blocks: 999"))
    assert not is_ours()
