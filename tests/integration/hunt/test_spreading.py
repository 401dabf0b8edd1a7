"""A hunt on several cores."""

import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.checks.verdict import Finding, Verdict
from harness.process.pool import Pool, open_pool
from harness.testing.generating import SearchSpace, clusters_of, plainest
from harness.tools.hunt import search as searching
from harness.tools.hunt.oracle import CRASH, Comparison, Failure
from harness.tools.hunt.search import Plan, Tally, search
from tests.builders import DYNAMO
from tests.integration.hunt.support import run_named_batch
from tests.integration.sweep.support import listener

FAILURE = Failure(
    plainest(clusters_of(None)[0]).spec, Verdict([]), Finding(CRASH, None, "no such file"), real_clock=False
)


class ScriptedPool(Pool):
    """Each batch has its tally at once, or never."""

    slots = 2

    def __init__(self, tallies):
        self._tallies = tallies

    def submit(self, fn, plan=None, number=None, deadline=None):
        future = Future()
        if number in self._tallies:
            future.set_result(self._tallies[number])
        return future


@pytest.fixture
def surveyed(monkeypatch):
    """Spares a test the survey."""

    def survey(plan, deadline):
        scope = SearchSpace(clusters_of(None), (), real_clock=plan.comparison.target == "live")
        return SimpleNamespace(tally=Tally(), run=lambda: replace(plan, scope=scope))

    monkeypatch.setattr(searching, "_Survey", survey)
    monkeypatch.setattr(searching, "_LAST_ANSWER_S", 0)


def test_the_same_is_found_on_one_core_and_on_two(monkeypatch):
    monkeypatch.setattr(searching, "run_batch", run_named_batch)
    hunt = Plan(Comparison("hits-never-used"), 0, rules=DYNAMO), time.time() + 600
    with open_pool(2) as pool:
        _, spread = search(*hunt, pool=pool)
    assert spread.pooled
    assert spread == search(*hunt)[1]


@pytest.mark.usefixtures("surveyed")
def test_the_failure_of_the_earliest_batch_counts():
    later = replace(FAILURE, spec={})
    pool = ScriptedPool({2: Tally(failure=later), 1: Tally(judged=5, failure=FAILURE), 0: Tally(judged=32)})
    _, tally = search(Plan(Comparison("honest"), 0), time.time() + 600, pool=pool)
    assert (tally.failure, tally.judged, tally.out_of_time) == (FAILURE, 37, False)


@pytest.mark.usefixtures("surveyed")
def test_a_batch_that_never_answers_neither_outlasts_the_deadline_nor_hides_a_failure():
    pool = ScriptedPool({1: Tally(judged=7), 2: Tally(failure=FAILURE)})
    _, tally = search(Plan(Comparison("honest"), 0), time.time(), pool=pool)
    assert (tally.failure, tally.judged, tally.out_of_time) == (FAILURE, 7, True)


@pytest.mark.usefixtures("surveyed")
def test_a_real_clock_shares_the_cores_only_when_asked():
    plan, pool = Plan(Comparison("live"), 0), ScriptedPool({0: Tally(judged=3)})
    assert [search(plan, time.time(), pool=pool, on_any_clock=asked)[1].judged for asked in (False, True)] == [0, 3]


@pytest.mark.usefixtures("surveyed")
def test_a_crash_that_happens_only_in_the_pool_is_no_finding(harness, monkeypatch):
    monkeypatch.setattr("harness.process.pool.open_pool", lambda jobs: ScriptedPool({0: Tally(failure=FAILURE)}))
    result = harness("hunt", "--against", "honest", "--jobs", "2", "--max-seconds", "600")
    assert result.exit_code == 3
    assert "no such file\nThe same spec passes here" in result.stderr
    assert not Path("fixtures").exists()


def test_a_server_is_not_hunted_in_parallel(harness):
    with listener() as server:
        result = harness("hunt", "--against", f"http://127.0.0.1:{server.getsockname()[1]}", "--jobs", "2")
    assert (result.exit_code, "one server" in result.stderr) == (2, True)
