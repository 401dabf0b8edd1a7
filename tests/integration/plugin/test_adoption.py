import shlex

import pytest

from harness.errors import MissingTargetError, UnsupportedError
from tests.integration.plugin.support import RACY, Altered, case_text, raises, slower, unchanged
from tests.integration.plugin.test_runs import matrix


def ran(result):
    return [line.partition("::")[0] for line in result.outlines if " PASSED " in line]


@pytest.mark.parametrize(
    ("arguments", "cases"),
    [
        ((), ["fixtures/mine", "fixtures/same", "builtin/sub/ours"]),
        (("fixtures/mine.case.yaml",), ["fixtures/mine"]),
        (("--conformance-builtin",), ["builtin/same", "builtin/sub/ours"]),
        (("-k", "sub"), ["builtin/sub/ours"]),
    ],
)
def test_a_named_target_gets_the_built_in_cases_once(project, arguments, cases):
    for name in ("same", "sub/ours"):
        project.write(project.built_in / f"fixtures/{name}.case.yaml", case_text())
    project.case("mine")
    project.case("same")
    project.target("other", unchanged)
    assert ran(project.run("-v", *arguments, targets=["other"])) == [f"{case}.case.yaml" for case in cases]


def test_the_printed_command_runs_one_built_in_cell(project):
    for name in ("a", "extra"):
        project.write(project.built_in / f"fixtures/{name}.case.yaml", case_text())
    project.target("other", slower)
    command = next(line for line in project.run(targets=["other"]).outlines if line.startswith("Reproduce: "))
    project.pytest(*shlex.split(command)[2:]).assert_outcomes(failed=1, deselected=1)


def test_a_missing_target_fails_once(project):
    for name in "abc":
        project.case(name)
    project.target("other", raises(MissingTargetError("harness setup other")))
    result = project.run(targets=["other"])
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["other could not run: harness setup other"])


@pytest.mark.parametrize("change", [raises(UnsupportedError("no")), lambda log: log.events.clear()])
def test_a_target_that_shows_nothing_fails_the_run_beside_one_that_passes(project, change):
    project.case()
    project.target("good", unchanged)
    project.target("blind", change)
    result = project.run(targets=["good", "blind"])
    assert (result.ret, matrix(result)["blind vllm -"][0]) == (pytest.ExitCode.TESTS_FAILED, 0)


def test_not_observable_is_an_outcome_of_its_own(project):
    project.case()
    project.case("racy", extra=RACY)
    project.target("live", unchanged)
    result = project.run("-ra", targets=["live"])
    result.stdout.fnmatch_lines(["*= 1 passed*, 1 not observable in *"])
    assert "skipped" not in result.stdout.str().lower()


def test_the_timeout_reaches_the_target(project):
    project.case()
    result = project.run("--conformance-timeout=0.05", targets=["command:sleep 999"])
    result.stdout.fnmatch_lines(["*within the timeout of 0.05 s*", "Reproduce: *--conformance-timeout=0.05 *"])
    assert project.run("--conformance-timeout=nan").ret == pytest.ExitCode.USAGE_ERROR


def test_a_target_may_keep_its_processes_for_the_whole_run(project):
    calls = []

    class Keeping(Altered):
        def __enter__(self):
            calls.append("enter")

        def __exit__(self, *_):
            calls.append("exit")

    project.case("a")
    project.case("b")
    project.stand_ins["other"] = Keeping(lambda log: calls.append("run"))
    project.run(targets=["other"])
    assert calls == ["enter", "run", "run", "exit"]
