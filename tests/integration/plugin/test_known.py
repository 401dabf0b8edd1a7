from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from harness.cli import cli
from harness.conformance import known as accepting
from harness.conformance.cases import load_cells
from harness.conformance.layout import goldens_in
from harness.errors import TargetError, UnsupportedError
from harness.spec.known import load_known, matches
from harness.util.package_data import built_in
from tests.integration.plugin.support import finishes_twice, raises, slower, unchanged
from tests.integration.plugin.test_runs import matrix

PASSED, FAILED, KNOWN = (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0)


def known(entry="cells: [a], rules: [exact]", target="other"):
    return f"version: 1\ndivergences:\n  - {{target: '{target}', {entry}, reason: Its clock is slow.}}\n"


def slow_and_twice(log):
    slower(log)
    finishes_twice(log)


@pytest.mark.parametrize(
    ("change", "text", "counts", "line"),
    [
        (slower, known(), KNOWN, "Known, in 1: known.yaml:3: divergences?0?: Its clock is slow."),
        (slower, known("cells: ['*.vllm'], rules: [exact]", "oth*"), KNOWN, "=*1 known in *"),
        (slower, known(target="another"), FAILED, "Cell a.vllm breaks: exact"),
        (slower, known("cells: [b], rules: [exact]"), FAILED, "warning: known.yaml:3: *no cell matches 'b'"),
        (slow_and_twice, known(), FAILED, "Cell a.vllm breaks, besides what is known: ends-once, exact"),
        (unchanged, known(), FAILED, "known.yaml:3: * lists a.vllm, which no longer fails*"),
        (raises(UnsupportedError("no")), known(), FAILED, "*no longer fails*"),
        (raises(TargetError("crashed")), known("cells: [a], rules: [target-error]"), KNOWN, "=*1 known in *"),
        (slower, known("rules: [exact], message_contains: cold"), KNOWN, "=*1 known in *"),
        (slower, known("rules: [exact], message_contains: frozen"), FAILED, "*breaks: exact"),
        (unchanged, known("rules: [exact]"), PASSED, "*= 1 passed*"),
    ],
)
def test_what_an_entry_accepts(project, change, text, counts, line):
    project.case()
    project.target("other", change)
    project.write("known.yaml", text)
    result = project.run("--conformance-known=known.yaml", targets=["other"])
    assert matrix(result) == {"other vllm -": counts}
    assert (result.ret == 0) == (counts != FAILED)
    result.stdout.fnmatch_lines([line])


def test_the_settings_name_a_file_beside_them_and_junit_has_the_version(project, monkeypatch):
    project.case()
    project.target("other", lambda log: (slower(log), log.header.update(target_version="9.9")))
    project.write("known.yaml", known())
    project.write("pyproject.toml", "[tool.pytest.ini_options]\nconformance_known = ['known.yaml']")
    monkeypatch.chdir(project.root / "fixtures")
    result = project.run("--junitxml=out.xml", targets=["other"])
    assert result.ret == 0
    result.stdout.fnmatch_lines(["Version of other: 9.9"])
    (test,) = ElementTree.parse("out.xml").iter("testcase")
    assert test.find("skipped").get("type") == "pytest.xfail"
    assert {p.get("name"): p.get("value") for p in test.iter("property")}["conformance_target_version"] == "9.9"


def test_our_own_files_explain_a_failure_but_accept_it_only_when_asked(project, monkeypatch):
    project.case()
    project.target("other", slower)
    project.write("ours/fixtures/known/other.yaml", known())
    monkeypatch.setattr(accepting, "built_in", lambda folder: project.root / "ours" / folder)
    result = project.run(targets=["other"])
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["A known fault of other: Its clock is slow.", "*--conformance-known=builtin"])
    assert project.run("--conformance-known=builtin", targets=["other"]).ret == 0


def test_every_pattern_in_our_own_files_matches_a_cell():
    files = accepting.built_in_files()
    golden = built_in("golden")
    cells = [path.relative_to(golden).with_suffix("").as_posix() for path in goldens_in(golden)]
    # Those with a server's faults have no golden.
    cells += [cell.id for path in built_in("fixtures").glob("defects/*.case.yaml") for cell in load_cells(path)]
    patterns = [pattern for file in files for entry in load_known(file).values() for pattern in entry.cells or ()]
    assert [pattern for pattern in patterns if not any(matches(cell, pattern) for cell in cells)] == []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (known("cell: [a], rules: [exact]"), "known.yaml:3: divergences[0].cell"),
        (known().replace("Its clock is slow.", "' '"), "known.yaml:3: divergences[0].reason"),
        (known().replace("version: 1", "version: 2"), "known.yaml:1: version"),
        (known("rules: [nothing-compared]"), "a target that shows nothing never passes"),
    ],
)
def test_a_bad_file_is_explained(project, text, complaint):
    project.write("known.yaml", text)
    result = CliRunner().invoke(cli, ["validate", "known.yaml"])
    assert (result.exit_code, complaint in result.stderr) == (2, True)
    assert complaint in project.run("--conformance-known=known.yaml").stderr.str()
