"""What a failing cell leaves behind."""

import harness
from harness.events.files import read_log
from tests.integration.plugin.support import slower, unchanged

FILES = ["actual.jsonl", "expected.jsonl", "report.txt", "view.html"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_both_logs_and_their_page_stay_until_the_cell_passes(project):
    project.case("deep/a")
    project.target("other", slower)
    result = project.run(targets=["other"])
    folder = project.root / "conformance-failures/fixtures.deep.a.vllm-other"
    assert f"Page: {folder.relative_to(project.root)}/view.html" in result.outlines
    assert names(folder) == FILES
    (finding,) = harness.diff(folder / "expected.jsonl", folder / "actual.jsonl").findings
    message = finding.message.replace("expected", "offline").replace("actual", "other")
    assert message in (folder / "view.html").read_text()
    assert message in (folder / "report.txt").read_text()

    project.target("other", unchanged)
    project.run(targets=["other"]).assert_outcomes(passed=1)
    assert not folder.exists()


def test_offline_is_shown_beside_its_golden_in_the_folder_asked_for(project):
    project.case()
    project.update()
    golden = project.root / "golden/a.vllm.jsonl"
    golden.write_text(golden.read_text().replace('"reused_input_tokens":8', '"reused_input_tokens":4'))
    project.run("--conformance-failures=kept")
    folder = project.root / "kept/fixtures.a.vllm-offline"
    assert names(folder) == FILES
    assert read_log(folder / "expected.jsonl") == read_log(golden)
    assert not (project.root / "conformance-failures").exists()


def test_a_folder_that_cannot_be_written_does_not_hide_the_failure(project):
    project.case()
    project.write("conformance-failures", "a file")
    project.run().stdout.fnmatch_lines(["*a.vllm.jsonl does not exist*", "The logs could not be kept*"])
