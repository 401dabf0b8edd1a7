import shlex
import stat

import pytest

from harness.checks import check
from harness.errors import TargetError
from harness.events.files import read_log
from harness.util.package_data import built_in
from tests.integration.plugin.support import BOTH_MODES, finishes_twice, hides, raises, slower


def test_a_missing_golden_fails_and_the_printed_command_writes_it(project):
    project.case("it's")
    result = project.run()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["?golden? golden/it's.vllm.jsonl does not exist."])
    assert project.goldens() == {}

    (command,) = {line for line in result.outlines if line.startswith("To accept this log: ")}
    result = project.pytest(*shlex.split(command.partition(": pytest ")[2]))
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["wrote golden/it's.vllm.jsonl"])

    golden = project.root / "golden" / "it's.vllm.jsonl"
    assert stat.S_IMODE(golden.stat().st_mode) == stat.S_IMODE(project.write("plain", "").stat().st_mode)
    assert "target_version" not in read_log(golden).header
    assert project.run().ret == 0


def test_a_mismatch_names_the_first_divergence_and_an_update_reports_it(project):
    project.case()
    project.update()
    before = project.goldens()
    project.target("offline", slower)

    result = project.run()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["*cold*", "*24*", "Reproduce: pytest --conformance *a.case.yaml::vllm-offline"])
    assert project.goldens() == before

    project.update().stdout.fnmatch_lines(["*= conformance =*", "updated golden/a.vllm.jsonl: *12.0*24.0*"])
    assert project.goldens() != before


def test_a_golden_that_records_less_passes_and_an_update_completes_it(project):
    project.case()
    project.target("offline", hides("token"))
    project.update()
    before = project.goldens()
    project.stand_ins.clear()

    result = project.run()
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["Not compared, until --snapshot-update adds it to a golden: token"])
    assert project.goldens() == before

    project.update().stdout.fnmatch_lines(["updated golden/a.vllm.jsonl: added token"])
    assert '"kind":"token"' in project.goldens()["a.vllm.jsonl"]


@pytest.mark.parametrize(
    ("damage", "explanation"),
    [
        (lambda text: text + "<<<<<<< HEAD\n", "*golden/a.vllm.jsonl:*"),
        (lambda text: "\xff" + text, "*golden/a.vllm.jsonl*"),
        (lambda text: text.replace("16", "17", 1), "*golden/a.vllm.jsonl:1*"),
    ],
    ids=["not JSON", "not UTF-8", "another header"],
)
def test_a_damaged_golden_fails_and_can_be_regenerated(project, damage, explanation):
    project.case()
    project.update()
    before = project.goldens()
    (project.root / "golden/a.vllm.jsonl").write_text(damage(before["a.vllm.jsonl"]), encoding="latin-1")
    result = project.run()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines([explanation])
    assert project.update().ret == 0
    assert project.goldens() == before


@pytest.mark.parametrize("flag", ["--snapshot-update", "--snapshot-update-new-only"])
@pytest.mark.parametrize("fault", ["invariant", "expectation"])
def test_a_wrong_log_is_not_written(project, fault, flag):
    if fault == "invariant":
        project.case()
        project.target("offline", finishes_twice)
    else:
        project.case(expect="{requests: [{id: warm, first_reuse: 4}]}")
    result = project.run(flag)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["golden/a.vllm.jsonl was not written*"])
    assert project.goldens() == {}


def test_no_update_deletes_a_golden(project):
    project.case("a", extra=BOTH_MODES, handoff=True)
    b = project.case("sub/a")
    project.update()
    project.write("golden/README.md", "Ours.")
    project.write("golden/other.jsonl", "{}")
    before = project.goldens()
    assert len(before) == 5

    node = "fixtures/a.case.yaml::vllm-full_prompt-offline"
    for selection in (["-k", "sub"], [b], [node], ["--deselect", node], ["--ignore", b]):
        assert project.update(*selection).ret == 0
        assert project.goldens() == before

    b.write_text("description: [")
    project.target("offline", raises(TargetError("gone")))
    project.update().assert_outcomes(failed=3, passed=1)
    assert project.goldens() == before


def test_orphans_are_reported_and_kept(project):
    project.case("a", extra=BOTH_MODES, handoff=True)
    project.case("b")
    project.update()
    before = project.goldens()
    project.case("a", handoff=True)
    (project.root / "fixtures/b.case.yaml").unlink()
    result = project.update()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["rm -- golden/a.vllm.destination_missing.jsonl golden/b.vllm.jsonl"])
    assert project.goldens() == before


def test_two_cases_cannot_share_a_golden(project):
    project.write("a.case.yaml", project.case().read_text())
    result = project.update()
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*would share their goldens*"])


def test_ordinary_snapshots_work_beside_goldens(project):
    project.case()
    project.write("tests/test_plain.py", "def test_it(snapshot): assert snapshot == 1")
    project.update(".").assert_outcomes(passed=2)
    project.run(".").assert_outcomes(passed=3)
    assert (project.root / "tests/__snapshots__/test_plain.ambr").exists()


def test_the_built_in_goldens_are_logs_that_keep_the_invariants():
    goldens = list(built_in("golden").rglob("*.jsonl"))
    assert len(goldens) >= 12
    assert [path.name for path in goldens if not check(read_log(path)).ok] == []
