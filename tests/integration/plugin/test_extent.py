"""A run says how much it judged, in its last line and in JUnit."""

from xml.etree import ElementTree

import pytest

from harness.errors import TargetError
from tests.integration.plugin.support import RACY, finishes_twice, hides, raises, real_clock, slower
from tests.integration.plugin.test_known import known
from tests.integration.plugin.test_runs import matrix


def run(project, change, *flags):
    project.target("other", change)
    result = project.run("--junitxml=out.xml", *flags, targets=["other"])
    suite = ElementTree.parse(project.root / "out.xml").find("testsuite")
    extent = suite.find("properties/property[@name='conformance_judged']").get("value")
    assert result.outlines[-1].startswith(f"{extent}: ")
    return result.ret, int(suite.get("failures")), extent


def test_a_run_that_judged_little_says_so(project):
    project.case()
    for name in "bc":
        project.case(name, extra=RACY)
    line = "Judged only 1 of 3 cells on other, and 2 in part"
    assert run(project, real_clock) == (0, 0, line)


@pytest.mark.parametrize("change", [hides("admitted"), raises(TargetError("crashed"))])
def test_a_run_that_judged_nothing_fails_in_junit_too(project, change):
    project.case()
    project.write("known.yaml", known("rules: [target-error]"))
    status, failures, line = run(project, change, "--conformance-known=known.yaml")
    assert (status, failures) == (1, 1)
    assert line.startswith("Judged 0 of 1 cell")
    assert "FAILED" in line


@pytest.mark.parametrize("blind", [hides("admitted"), real_clock])
def test_a_cell_that_is_partly_out_of_sight_fails_on_the_rest(project, blind):
    project.case(extra=RACY)
    assert run(project, lambda log: (blind(log), finishes_twice(log))) == (1, 1, "Judged 1 of 1 cell on other")


@pytest.mark.parametrize(("level", "counts"), [("causal", (1, 0, 0, 0)), ("exact", (0, 1, 0, 0))])
def test_only_the_exact_level_holds_a_case_to_its_times(project, level, counts):
    project.case(expect="{events: [{kind: first_token, request: cold, at_ms: [12]}]}")
    project.update().assert_outcomes(passed=1)
    project.target("other", slower)
    assert matrix(project.run(f"--conformance-level={level}", targets=["other"])) == {"other vllm -": counts}


def test_a_race_excuses_no_short_output(project):
    def cuts_short(log):
        real_clock(log)
        hides("token")(log)
        for event in log.events:
            event.update({"output_length": 1} if event["kind"] == "terminal" else {})

    project.case(extra=RACY)
    project.target("other", cuts_short)
    project.run(targets=["other"]).stdout.fnmatch_lines(["?causal? request cold: output_length is 2 in offline and 1*"])
