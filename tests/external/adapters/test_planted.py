"""Bugs planted in two systems that have rules of their own are caught without the replayer as the reference."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness.targets.environments import built_python
from harness.util.package_data import built_in
from tests.integration.plugin.conftest import LEAN

PYTHONS = {
    # That environment has transformers, and PyTorch for the CPU.
    "transformers": (built_python("vllm-scheduler"), "run `harness setup vllm-scheduler`"),
    "sched_sim": (find_spec("sched_sim") and sys.executable, "run `pip install sched-sim==0.2.1`"),
}
# The system, the bug, a case, and the rule that catches it.
BUGS = [
    ("transformers", "keeps_the_blocks_of_a_canceled_request", "cancel/running", "workers-drained"),
    ("transformers", "serves_the_newest_first", "order/by-arrival", "expect"),
    ("transformers", "drops_the_prefix_match", "cache/same-prompt", "missed-hit"),
    ("transformers", "wastes_half_the_token_budget", "budget/long-prompt", "golden"),
    ("sched_sim", "admits_one_too_many", "slots/two", "max-num-seqs"),
    ("sched_sim", "admits_only_into_an_empty_batch", "slots/refilled-at-once", "expect"),
    ("sched_sim", "grows_without_memory", "memory/two-outgrow-it", "expect"),
    ("sched_sim", "sorts_its_queue_backwards", "slots/come-back", "golden"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    for system in PYTHONS:
        shutil.copy(Path(__file__).with_name("planted.py"), folder / f"in_{system}.py")
    return folder


@pytest.mark.parametrize(("system", "bug", "case", "rule"), BUGS, ids=[bug for _, bug, _, _ in BUGS])
def test_a_planted_bug_is_caught(pytester, monkeypatch, folder, system, bug, case, rule):
    python, advice = PYTHONS[system]
    if not python:
        pytest.skip(advice)
    monkeypatch.setenv("PLANTED_CHOICE", str(folder / "choice"))
    monkeypatch.setenv("PLANTED_ADAPTER", str(built_in("examples") / f"{system}_adapter.py"))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", lambda self: None)
    copy = shutil.copy(built_in("fixtures") / "any-engine" / f"{case}.case.yaml", pytester.path)

    def run(planted, against, *flags):
        (folder / "choice").write_text(planted)
        target = f"--conformance-target=python:{folder}/in_{system}.py", f"--conformance-target-python={python}"
        against = f"--conformance-against={against}"
        return pytester.runpytest_inprocess(*LEAN, "--conformance", *target, against, *flags, copy)

    run("", "golden", "--snapshot-update").assert_outcomes(passed=1)
    run("", "golden").assert_outcomes(passed=1)
    if rule == "golden":
        # Another correct engine might schedule so. Only this one's own past shows the change.
        run(bug, "none").assert_outcomes(passed=1)
    caught = run(bug, "golden" if rule == "golden" else "none")
    caught.assert_outcomes(failed=1)
    caught.stdout.fnmatch_lines([f"[[]{rule}[]]*"])
