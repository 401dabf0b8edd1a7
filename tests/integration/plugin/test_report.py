"""`--conformance-report` and `harness combine`."""

import json
import shlex
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

from harness.cli import cli
from harness.errors import MissingTargetError
from harness.schemas import schema
from tests.integration.plugin.bugs import ends_late
from tests.integration.plugin.support import BOTH_MODES, finishes_twice, hides, raises, unchanged
from tests.integration.view.conftest import browser, tab  # noqa: F401

MARKUP = "<img src=x onerror=alert(1)></pre> | `a` &amp;"


def reported(project, *arguments, targets=("mine",), name="report.json"):
    outcome = project.run("fixtures", f"--conformance-report={name}", *arguments, targets=targets)
    report = json.loads((project.root / name).read_text())
    jsonschema.validate(report, schema("conformance-report"))
    return outcome, report["systems"]


def harness(*arguments):
    return CliRunner().invoke(cli, arguments)


def test_each_cell_has_its_place_and_outcome(project):
    project.case("cache/reuse")
    project.case("handoff/ends", handoff=True, extra=BOTH_MODES, expect="{requests: [{id: warm, status: completed}]}")
    project.target("mine", hides("admitted"))
    _, (system,) = reported(project)
    keys = ("area", "engine_type", "timing_mode", "outcome", "judged", "needs")
    assert [tuple(cell[key] for key in keys) for cell in system["cells"]] == [
        ("cache", "vllm", None, "not observable", "in part", ["events: admitted"]),
        ("handoff", "vllm", "destination_missing", "passed", "in full", []),
        ("handoff", "vllm", "full_prompt", "passed", "in full", []),
    ]
    assert (system["result"], system["rules"], system["against"]) == ("passed", ["vllm-0.36"], ["offline"])
    assert "Not compared" in system["cells"][1]["verdicts"]


def test_the_commands_in_a_report_give_the_same_result(project):
    project.case("a")
    project.case("b")
    project.case("left-out")
    project.target("mine", ends_late)
    _, (system,) = reported(project, "-k", "not left", "--conformance-timeout=50")
    failure = system["cells"][0]["failure"]
    assert (system["result"], failure["divergence"][:7]) == ("failed", "[exact]")
    project.pytest(*shlex.split(failure["reproduce"])[1:]).assert_outcomes(failed=1)
    project.pytest(*shlex.split(system["command"])[1:]).assert_outcomes(failed=2, deselected=1)


def test_the_command_shows_which_cells_were_left_out(project):
    for name in "abc":
        project.case(name)
    project.target("mine", unchanged)
    _, (system,) = reported(project, "--deselect=fixtures/b.case.yaml", "--ignore=fixtures/c.case.yaml")
    project.pytest(*shlex.split(system["command"])[1:]).assert_outcomes(passed=1, deselected=1)


@pytest.mark.parametrize("trouble", ["malformed", "nothing judged", "stopped"])
def test_a_run_that_shows_too_little_does_not_pass(project, trouble):
    project.case("a")
    project.case("b")
    project.target("mine", hides("admitted") if trouble == "nothing judged" else unchanged)
    project.target("other", raises(MissingTargetError("gone")) if trouble == "stopped" else unchanged)
    if trouble == "malformed":
        project.write("fixtures/c.case.yaml", "spec: 1")
    _, (system, _) = reported(project, targets=("mine", "other"))
    assert (system["result"], len(system["problems"])) == ("incomplete", 1)


def test_xdist_gives_the_same_report(project):
    project.case("a")
    project.case("b", expect="{requests: [{id: warm, first_reuse: 4}]}")
    project.update("-k", "a.case")
    _, alone = reported(project, targets=["offline"])
    assert [cell["outcome"] for cell in alone[0]["cells"]] == ["passed", "failed"]
    (project.root / "report.json").unlink()
    assert reported(project, "-n", "2", targets=["offline"])[1] == alone


def test_no_secret_is_published(project):
    target = "http://user:hunter2pass@127.0.0.1:1/?key=k3y-of-mine"
    project.case("a")
    project.target(target, raises(RuntimeError(f"cannot use {target}")))
    _, (system,) = reported(project, "--conformance-report=report.html", "--showlocals", targets=[target])
    assert "RuntimeError" in system["cells"][0]["failure"]["text"]
    written = (project.root / "report.json").read_text() + (project.root / "report.html").read_text()
    assert [secret for secret in ("hunter2pass", "k3y-of-mine") if secret in written] == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--conformance-report=report.xml"], "must end in .html"),
        (["--conformance-report=known.json", "--conformance-known=known.json"], "a file that this run reads"),
        (["--conformance-report=known.json/report.html"], "cannot write"),
    ],
)
def test_a_wrong_name_is_explained_and_harms_nothing(project, arguments, said):
    project.case("a")
    project.target("mine", unchanged)
    text = json.dumps({"version": 1, "divergences": [{"target": "other", "rules": ["exact"], "reason": "why"}]})
    known = project.write("known.json", text)
    outcome = project.run("fixtures", *arguments, targets=["mine"])
    assert (outcome.ret, said in str(outcome.stdout) + str(outcome.stderr)) == (pytest.ExitCode.USAGE_ERROR, True)
    assert known.read_text() == text


@pytest.fixture
def two_reports(project):
    def wrong(log):
        finishes_twice(log)
        log.header["target_version"] = MARKUP

    case = project.case("cache/reuse")
    case.write_text(case.read_text().replace("Two requests share a prefix.", json.dumps(MARKUP)))
    project.target("good", unchanged)
    project.target("bad", wrong)
    return [f"{name}.json" for name in ("good", "bad") if reported(project, targets=[name], name=f"{name}.json")]


def test_reports_combine_into_a_table(two_reports):
    rows = harness("combine", *two_reports).output.splitlines()
    assert rows[2].endswith("| vllm-0.36 | offline | passed | 1 of 1 | 1 | 0 | 0 | 0 |")
    assert rows[3].endswith("| failed | 1 of 1 | 0 | 1 | 0 | 0 |")
    assert r"\<img src=x onerror=alert(1)\>\</pre\> \| \`a\` \&amp;" in rows[3]
    assert rows[-1].endswith("`pytest --conformance --conformance-target=bad fixtures`")
    assert harness("combine", *two_reports, "-o", "both.json").exit_code == 0
    assert harness("combine", "both.json").output.splitlines() == rows
    assert "a conformance report" in harness("validate", "both.json").output


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (
            lambda text: text.replace('"version": 1', '"version": 2'),
            "good.json:3: version: this release reads version 1",
        ),
        (lambda text: text.replace('"in full"', '"fully"'), "systems[0].cells[0].judged"),
        (lambda text: "[]", "not a conformance report"),
        (lambda text: text[:200], "good.json:"),
    ],
)
def test_a_damaged_report_is_bad_input(two_reports, change, said):
    Path("good.json").write_text(change(Path("good.json").read_text()))
    result = harness("combine", *two_reports)
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr


def test_combining_overwrites_no_input(two_reports):
    assert harness("combine", *two_reports, "-o", "good.json").exit_code == 2


def test_the_page_in_a_browser(two_reports, tab):  # noqa: F811
    harness("combine", *two_reports, "-o", "page.html")
    requests, messages = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: messages.append(message.text))
    tab.goto(Path("page.html").absolute().as_uri())
    assert tab.locator("#systems b").all_inner_texts() == ["passed", "failed"]
    assert (tab.locator("img").count(), tab.inner_text("#s2 .cell small")) == (0, MARKUP)

    assert tab.inner_text("#s2 .divergence").startswith("[exact], request cold")
    assert "terminal" in tab.locator("#s2 .divergence mark").last.inner_text()
    assert tab.is_visible("#s2 .reproduce")

    assert not tab.is_visible("#s1-1")
    tab.click("#s1 .matrix a")
    tab.wait_for_selector("#s1-1")
    assert "PASS: judged 2 of 2 requests" in tab.inner_text("#s1-1")
    assert (len(requests), messages) == (1, [])
