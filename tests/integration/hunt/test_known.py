"""A hunt runs the specs that show a known divergence, and accepts only what its entry describes."""

import time
from pathlib import Path

import pytest

from harness.conformance.cases import load_cells
from harness.tools.hunt import search as searching
from harness.tools.hunt.known import filter_known, load_known_entries
from harness.tools.hunt.oracle import Comparison, open_oracle
from harness.tools.hunt.reporting import coverage
from harness.tools.hunt.search import Plan, search
from harness.util.package_data import built_in
from tests.integration.plugin.bugs import ends_late, misplaces, of, together
from tests.integration.plugin.support import Altered, slower
from tests.integration.plugin.test_second_bugs import printed_entry
from tests.oracles.faulty import FAULTY


@pytest.fixture(autouse=True)
def _in_an_empty_folder_with_small_batches(monkeypatch, pytester):
    monkeypatch.setattr(searching, "BATCH", 4)


def searched(target, entries):
    Path("known.yaml").write_text(f"version: 1\ndivergences:\n{entries}\n")
    return search(Plan(Comparison(target), 0, load_known_entries(["known.yaml"], target)), time.time() + 600, batches=1)


def scenario_of(case):
    return load_cells(built_in("fixtures") / f"{case}.case.yaml")[0].scenario


def left(target, scenario, file):
    with open_oracle(Comparison(target)) as oracle:
        return [
            f.field or f.rule
            for f in filter_known(oracle.judge(scenario), scenario, oracle, load_known_entries([file], target))[0]
        ]


def late_in_one_plain_request(log):
    if len(of(log, "arrived")) == 1 and of(log, "terminal") and of(log, "arrived")[0]["input_length"] == 20:
        ends_late(log)


def test_the_printed_entry_accepts_the_case_and_lets_the_hunt_go_on(harness, add_target, pytester):
    name = add_target("late", Altered(late_in_one_plain_request).run)
    result = harness("hunt", "--against", name, "--max-seconds", "600")
    plan, tally = searched(name, printed_entry(result.stdout))
    assert tally.excused == 1
    assert tally.failure.spec["topology"]["kind"] == "disaggregated"
    assert f"judged {tally.judged + 1} of" in coverage(plan, tally, 1)
    words = "--conformance", "--conformance-target=late", "--conformance-known=known.yaml", "fixtures"
    pytester.runpytest_inprocess(*words).stdout.fnmatch_lines(["Judged 1 of 1 cell on late: 1 known in *"])


def test_a_second_bug_is_found_in_a_spec_that_shows_the_first(add_target):
    entry = "  - {target: '*', findings: [{rule: exact, field: '*.t_ms'}], reason: It is slow.}"
    tally = searched(add_target("twofold", Altered(together(slower, misplaces)).run), entry)[1]
    assert tally.excused >= 5
    assert tally.failure.finding.field.endswith(".worker")


def test_an_entry_that_names_only_rules_is_about_what_its_cells_show(add_target):
    def two_bugs(scenario):
        return Altered(misplaces if scenario.spec.pools[0].workers.initial_workers > 1 else ends_late).run(scenario)

    entry = "  - {target: '*', cells: [engine/single-request], rules: [exact], reason: It ends late.}"
    name = add_target("twofold", two_bugs)
    (known,) = searched(name, entry)[0].known_entries
    for case, found in (("engine/single-request", []), ("cluster/round-robin", ["placed.worker"])):
        with open_oracle(Comparison(name)) as oracle:
            scenario = scenario_of(case)
            assert [f.field for f in filter_known(oracle.judge(scenario), scenario, oracle, [known])[0]] == found


def test_an_entry_accepts_neither_another_field_nor_another_kind_of_input(add_target):
    def activates_late(log):
        last = of(log, "destination_activated")[-1]
        for event in log.events[log.events.index(last) :]:
            event["t_ms"] += 1

    finding = "{rule: exact, field: destination_activated.t_ms, pool: decode}"
    entry = f"{{target: '*', cells: [vllm/instant-transfer], findings: [{finding}], reason: It hears late.}}"
    Path("known.yaml").write_text(f"{{version: 1, divergences: [{entry}]}}")
    instant, slow = scenario_of("vllm/instant-transfer"), scenario_of("vllm/one-reservation-a-pass")
    assert left(add_target("activating", Altered(activates_late).run), instant, "known.yaml") == []
    assert "destination_activated.t_ms" in left("activating", slow, "known.yaml")
    assert left(add_target("ending", Altered(ends_late).run), instant, "known.yaml")


def test_a_known_stall_hides_no_difference_before_it(add_target):
    def stalls_and_is_slow(scenario):
        log = FAULTY["vllm-deadlock-stands"].run(scenario)
        slower(log)
        return log

    Path("known.yaml").write_text("{version: 1, divergences: [{target: '*', rules: [no-stall], reason: Known.}]}")
    scenario = scenario_of("handoff/deadlock")
    assert left("vllm-deadlock-stands", scenario, "known.yaml") == []
    assert left(add_target("twofold", stalls_and_is_slow), scenario, "known.yaml")
