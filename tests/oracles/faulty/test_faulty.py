"""The built-in suite catches every faulty target by the right rule, and passes the honest one."""

from fnmatch import fnmatchcase

import pytest

from harness.checks import check
from harness.checks.invariants import INVARIANTS
from harness.conformance.cases import load_cells
from harness.conformance.expectations import check_expectations
from harness.conformance.result import CaseResult
from harness.spec.case_names import SUFFIX
from harness.targets.table import TARGETS, TargetInfo
from harness.util.package_data import built_in
from tests.builders import DYNAMO
from tests.oracles.faulty import EXPECTATION, FAULTY, HONEST

DEFECTS = {
    "vllm-failed-read-holds-source": "source-told",
    "vllm-refused-read-renews-lease": "renewal-has-use",
    "sglang-chunk-starves-decode": "holder-gives-way",
    "sglang-reservation-starves-decode": "holder-gives-way",
}
"""The real engines have these bugs, so the replayer copies them, and none needs planting."""


@pytest.fixture(scope="module")
def cells():
    cells = (cell for path in sorted(built_in("fixtures").rglob(f"*{SUFFIX}")) for cell in load_cells(path))
    return {cell.id: cell for cell in cells if cell.scenario.without_server_faults() is cell.scenario}


def judged(target, cell):
    trial = CaseResult(cell, target.name, target.run(cell.scenario))
    trial.judge()
    return trial


def test_the_honest_target_passes_every_cell(cells):
    assert len(cells) >= 100
    for cell in cells.values():
        trial = judged(HONEST, cell)
        assert (cell.id, trial.failures, trial.not_observable) == (cell.id, [], None)


def test_every_invariant_has_a_faulty_target():
    # Only real schedulers and running servers can break these, and their own tests plant the bugs.
    elsewhere = {"own-kv", "no-leak", "no-wrong-token", "resent-is-whole"}
    assert {target.rule for target in FAULTY.values()} | {*DEFECTS.values(), *elsewhere} == {*INVARIANTS, EXPECTATION}


@pytest.mark.parametrize("case", DEFECTS)
def test_a_known_defect_is_named_and_fails_nothing(case, cells):
    chosen = [cell for cell in cells.values() if cell.id.startswith(f"defects/{case}.")]
    assert chosen
    for cell in chosen:
        trial = judged(HONEST, cell)
        assert not trial.failures
        assert DEFECTS[case] in [defect.rule for defect in trial.known_defects]


def test_pytest_names_a_known_defect_in_its_summary(pytester):
    case = built_in("fixtures") / "defects" / f"vllm-failed-read-holds-source{SUFFIX}"
    result = pytester.runpytest_inprocess("--conformance", "--conformance-target=offline", case)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["Known defect of vllm-0.36 [[]source-told[]], request a: prefill worker 0 kept *"])


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_target_is_caught_by_its_rule(name, cells):
    target = FAULTY[name]
    chosen = [cell for cell in cells.values() if fnmatchcase(cell.id, target.cells)]
    assert chosen
    for cell in chosen:
        trial = judged(target, cell)
        broken = [finding.rule for finding in check(trial.log).findings]
        if target.rule == EXPECTATION:
            # The case itself must say what is wrong: a comparison would miss a bug that `offline` shared.
            complaints = check_expectations(trial.log, cell.expectations).broken
            assert complaints, cell.id
            assert {f"[expect] {complaint.message}" for complaint in complaints} <= set(trial.failures)
            assert not broken, cell.id
        else:
            assert target.rule in broken, cell.id
            assert f"[{target.rule}]" in "".join(trial.failures)


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_target_runs_scenarios_that_it_was_not_made_for(name, cells):
    for cell in (
        "faults/kill-prefill.vllm.full_prompt",
        "faults/too-late.sglang.full_prompt",
        "engine/eviction.trtllm",
    ):
        log = FAULTY[name].run(cells[cell].scenario)
        assert any(event["kind"] == "arrived" for event in log.events)


def test_a_bug_is_gone_when_its_run_is_over(cells):
    cell = cells["handoff/lifecycle.vllm.full_prompt"]
    before = HONEST.run(cell.scenario)
    for target in FAULTY.values():
        target.run(cell.scenario)
    assert HONEST.run(cell.scenario) == before


def make_target(options):
    return FAULTY["release-before-activation"]


def test_pytest_fails_a_faulty_target_and_names_the_rule(pytester, monkeypatch):
    monkeypatch.setitem(TARGETS, "suspect", TargetInfo("suspect", "", f"{__name__}:make_target", "virtual"))
    case = built_in("fixtures") / "handoff" / f"lifecycle{SUFFIX}"
    copy = pytester.makefile(SUFFIX, lifecycle=case.read_text().replace("axes:", f"axes:\n  rules: [{DYNAMO}]"))
    result = pytester.runpytest_inprocess("--conformance", "--conformance-target=suspect", copy)
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["[[]release-needs-activation[]]*", "suspect  vllm *full_prompt *0 *1 *0"])
