"""Which rule set a cell, a comparison and a hunt run under, before and after the default moves."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

import harness
from harness import rule_sets
from harness.cli import cli
from harness.conformance.cases import load_cells
from harness.errors import InputError
from harness.events.files import write_log
from harness.replayer import run
from harness.replayer.run import offline_log
from harness.targets.table import TARGETS
from harness.testing.generating import FEATURES, SearchSpace, clusters_of, draw
from harness.tools.calibrate.fit import scenario_of
from harness.tools.calibrate.recording import read_runs
from harness.tools.hunt.known import load_known_entries
from harness.tools.hunt.oracle import Comparison
from harness.tools.hunt.reporting import rerun_command
from harness.tools.hunt.search import Plan
from harness.util.package_data import built_in
from harness.workload.scenario import load_scenario
from tests.integration.plugin.support import BOTH_MODES, case_text, slower, unchanged

OLD, NEW = "dynamo-1.5", "next-2.0"
BOTH = f"axes: {{rules: [{OLD}, {NEW}]}}\n"
COMPLETES = "{requests: [{id: warm, status: completed}]}"


@pytest.fixture
def move_default(monkeypatch):
    """Start with OLD as the default. The function puts NEW first, whose blocks hold 4 tokens in place of 64."""
    old = tuple(rule_sets.rows_of(OLD))
    new = replace(rule_sets.find_rules("vllm", OLD), name=NEW, block_size=4)
    monkeypatch.setattr(rule_sets, "RULE_SETS", (*old, new))
    return lambda: monkeypatch.setattr(rule_sets, "RULE_SETS", (new, *old))


@pytest.fixture
def follows_old(monkeypatch):
    """The name of a target with a rule set of its own."""
    monkeypatch.setitem(TARGETS, "older", replace(TARGETS["offline"], name="older", rules=OLD))
    return "older"


def write_case(project, expect=COMPLETES, **parts):
    return project.write("fixtures/a.case.yaml", case_text(expect, **parts).replace("{block_size: 4, ", "{"))


def rules_of(case):
    return {cell.id: cell.rules for cell in load_cells(case)}


def test_a_stored_case_keeps_its_rules_when_the_default_moves(project, move_default):
    case = write_case(project)
    project.update()
    before = project.goldens()
    assert "rules" not in before["a.vllm.jsonl"]
    move_default()
    project.run().assert_outcomes(passed=2)
    assert project.update().ret == 0
    assert project.goldens() == before
    assert harness.replay(case).summary["rules"] == OLD


def test_a_new_case_takes_the_default_and_its_golden_records_it(project, move_default, monkeypatch):
    old_first = rule_sets.RULE_SETS
    move_default()
    case = write_case(project)
    project.update()
    assert f'"rules":"{NEW}"' in project.goldens()["a.vllm.jsonl"]
    monkeypatch.setattr(rule_sets, "RULE_SETS", old_first)
    assert rules_of(case) == {"a.vllm": NEW}
    project.run().assert_outcomes(passed=2)


def test_a_new_timing_mode_joins_the_rules_of_its_case(project, move_default):
    write_case(project, handoff=True)
    project.update()
    move_default()
    assert list(rules_of(write_case(project, handoff=True, extra=BOTH_MODES)).values()) == [OLD, OLD]


def test_the_built_in_cases_do_not_follow_the_default(move_default):
    move_default()
    cells = [cell for case in built_in("fixtures").glob("engine/*.case.yaml") for cell in load_cells(case)]
    assert {cell.rules for cell in cells if not cell.names_rules} == {OLD}


def test_other_rules_do_not_match_a_golden_even_with_the_same_events(project, move_default):
    project.case()
    project.update()
    project.case(extra=f"axes: {{rules: [{NEW}]}}")
    result = project.run()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines([f"*pools.agg.rules: golden {OLD}, offline {NEW}"])


def test_adding_the_axis_renames_no_cell(project, move_default):
    write_case(project)
    project.update()
    before = project.goldens()
    reuse = ", ".join(f"{{id: warm, first_reuse: {n}, only: {{rules: {name}}}}}" for name, n in ((OLD, 0), (NEW, 8)))
    case = write_case(project, f"{{requests: [{reuse}]}}", extra=BOTH)
    assert rules_of(case) == {"a.vllm": OLD, f"a.vllm.{NEW}": NEW}
    assert project.update().ret == 0
    assert project.goldens().items() > before.items()
    project.run().assert_outcomes(passed=3)

    write_case(project)
    project.run().stdout.fnmatch_lines([f"rm -- golden/a.vllm.{NEW}.jsonl"])


def test_a_rule_set_runs_with_the_engine_types_that_it_has(project, move_default):
    case = project.case(extra=f"axes: {{engine_type: [vllm, sglang], rules: [{NEW}, {OLD}]}}")
    assert rules_of(case) == {"a.vllm": NEW, f"a.vllm.{OLD}": OLD, "a.sglang": OLD}
    assert harness.replay(case).summary["rules"] == NEW


@pytest.mark.parametrize(
    ("axes", "field"),
    [
        ("{rules: [nobody]}", "axes.rules[0]"),
        (f"{{engine_type: [sglang], rules: [{OLD}, {NEW}]}}", "axes.rules[1]"),
        (f"{{engine_type: [vllm, sglang], rules: [{NEW}]}}", "axes.rules"),
        ("{same_events: [rules]}", "axes.same_events[0]"),
    ],
)
def test_a_wrong_axis_is_named(project, move_default, axes, field):
    with pytest.raises(InputError) as error:
        load_cells(project.case(extra=f"axes: {axes}"))
    assert f"a.case.yaml:12: {field}: " in str(error.value)


def test_an_axis_that_should_change_nothing_is_checked(project, move_default):
    axes = f"axes: {{rules: [{OLD}, {NEW}], same_events: [rules]}}"
    write_case(project, extra=axes)
    result = project.update()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines([f"Cell a.vllm.{NEW} breaks: same-events"])
    assert list(project.goldens()) == ["a.vllm.jsonl"]
    project.case(extra=axes)
    project.update().assert_outcomes(passed=3)


def test_a_fault_of_the_fast_path_alone_fails_the_cell(project, monkeypatch):
    project.case()
    project.update()
    replay = run._replay

    def late_without_a_recorder(scenario, policies, recorder, progress, **options):
        result = replay(scenario, policies, recorder, progress, **options)
        result.records[-1].terminal_ms += 0 if recorder else 1e-9
        return result

    monkeypatch.setattr(run, "_replay", late_without_a_recorder)
    result = project.run()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["?fast-path? *rows.warm.terminal_time_ms*"])


@pytest.mark.parametrize(
    ("parts", "change", "last_line"),
    [
        ({}, unchanged, f"Judged 1 of 1 cell moved to {OLD} on older: 1 passed*"),
        ({}, slower, f"Judged 1 of 1 cell moved to {OLD} on older: 1 failed*"),
        ({"expect": "{requests: [{id: warm, first_reuse: 8}]}"}, unchanged, "*and 1 in part*: 1 not observable*"),
        ({"expect": "{requests: [{id: warm, first_reuse: 8}]}"}, slower, "*: 1 failed*"),
        ({"extra": f"axes: {{rules: [{NEW}]}}"}, slower, "Left out: 1 cell of other rule sets, as older follows*"),
        ({"extra": BOTH}, unchanged, f"Judged 1 of 1 cell of {OLD} on older: 1 passed, 1 deselected*"),
    ],
    ids=["agrees", "differs", "an expectation of the other rules", "and differs", "about the other rules", "both"],
)
def test_a_target_is_judged_under_its_own_rules(project, move_default, follows_old, parts, change, last_line):
    move_default()
    write_case(project, **parts)
    assert project.update().ret == 0

    def under_old(log):
        assert log.header["pools"]["agg"]["rules"] == OLD
        change(log)

    project.target(follows_old, under_old)
    project.run("fixtures", targets=[follows_old]).stdout.fnmatch_lines([last_line])


def test_a_run_can_be_kept_to_one_rule_set(project, move_default):
    write_case(project, extra=BOTH)
    project.update()
    result = project.run("fixtures", f"--conformance-rules={NEW}")
    result.assert_outcomes(passed=1, deselected=1)
    result.stdout.fnmatch_lines([f"Judged 1 of 1 cell of {NEW} on offline.", "Left out: 1 cell of other rule sets*"])
    nothing = project.run("fixtures", f"--conformance-rules={NEW}", "-k", OLD)
    nothing.stdout.fnmatch_lines(["FAILED: no conformance case was judged. Some were found, and left out*"])
    assert project.run("--conformance-rules=nobody").ret == pytest.ExitCode.USAGE_ERROR


def test_the_replayer_takes_the_rules_of_a_target(move_default, follows_old):
    move_default()
    spec = {
        "topology": {"kind": "aggregated", "workers": {"initial_workers": 1}},
        "requests": [{"id": "a", "arrival_time_ms": 0, "input_tokens": 8, "output_tokens": 2}],
    }
    assert harness.replay(spec).summary["rules"] == NEW
    assert harness.replay(spec, target=follows_old).summary["rules"] == OLD
    assert f"Rule set: {OLD}." in str(harness.compare(spec, against=follows_old))
    assert f"Rule set: {NEW}." in str(harness.compare(spec, against=follows_old, rules=NEW))
    assert f"Rule set: {OLD}." in str(harness.handoff_summary("vllm", "full_prompt", target=follows_old).verdict)
    assert {cluster.rules.name for cluster in Plan(Comparison(follows_old), 0).clusters} == {OLD}
    assert {cluster.rules.name for cluster in Plan(Comparison(follows_old), 0, rules=NEW).clusters} == {NEW}


def test_the_commands_take_and_name_the_rules(move_default, follows_old):
    def output(*arguments):
        load = ["--input-tokens=8", "--output-tokens=2", "--request-count=1", "--replay-concurrency=1"]
        result = CliRunner().invoke(cli, [*arguments, *load])
        assert result.exit_code == 0, result.output
        return result.stdout

    move_default()
    assert NEW in output("replay")
    assert OLD in output("replay", "--rules", OLD)
    assert f"Rule set: {OLD}." in output("compare", "--against", follows_old)
    assert json.loads(output("replay", "--print-spec"))["engine"]["rank"]["rules"] == NEW


def run_cli(*arguments, status=0):
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result.stdout


def test_init_writes_the_default_out(project, move_default, monkeypatch):
    old_first = rule_sets.RULE_SETS
    move_default()
    run_cli("init")
    assert f"rules: [{NEW}]" in (project.root / "fixtures/first.case.yaml").read_text()
    monkeypatch.setattr(rule_sets, "RULE_SETS", old_first)
    project.run().assert_outcomes(passed=2)


def test_a_sweep_of_a_stored_case_keeps_its_rules(project, move_default):
    case = write_case(project)
    project.update()
    move_default()
    flags = ["--vary=num-workers=1", "--jobs=1", f"--journal={project.root / 'journal'}", "--report-json=-"]
    assert [point["rules"] for point in json.loads(run_cli("sweep", case, *flags))["points"]] == [OLD]


def test_artifacts_name_their_rules(project, move_default):
    move_default()
    assert json.loads(run_cli("artifacts", write_case(project)))["rules"] == NEW


def test_an_older_log_is_of_the_older_rules(project, move_default):
    case = write_case(project)
    project.update()
    older = project.root / "golden/a.vllm.jsonl"
    move_default()
    assert harness.check(older).ok
    assert f"Rule set: {OLD}." in str(harness.diff(older, harness.replay(case).log))
    verdict = harness.diff(older, harness.replay(case, rules=NEW).log)
    assert verdict.rule_sets == [OLD, NEW]
    assert f"the set-up: agg.rules is {OLD} in expected and {NEW} in actual" in verdict.not_compared


@pytest.mark.parametrize(
    ("pool", "more", "expected"),
    [({}, {}, OLD), ({"rules": NEW}, {}, NEW), ({}, {"target": "http://127.0.0.1:8000"}, NEW)],
)
def test_a_log_is_calibrated_under_its_rules(project, move_default, pool, more, expected):
    log = harness.replay(write_case(project), rules=OLD).log
    del log.header["pools"]["agg"]["rules"]
    log.header["pools"]["agg"] |= pool
    log.header.update(more)
    write_log(log, project.root / "run.jsonl")
    move_default()
    (recording,) = read_runs(project.root / "run.jsonl")
    assert scenario_of(recording, [None] * len(recording.served), {}).spec.pools[0].rank.rule_set.name == expected


def test_a_hunt_reads_known_cells_under_the_rules_of_its_target(project, move_default, follows_old):
    move_default()
    write_case(project)
    project.update()
    entry = {"target": follows_old, "cells": ["a.vllm"], "rules": ["exact"], "reason": "Why."}
    known = project.write("known.yaml", json.dumps({"version": 1, "divergences": [entry]}))
    (known,) = load_known_entries([str(known)], follows_old)
    assert [spec["engine"]["rank"]["rules"] for spec in known.specs] == [OLD]


@pytest.mark.parametrize(("rules", "program"), [(OLD, "pytest --conformance"), (NEW, "harness compare")])
def test_a_found_case_is_reproduced_by_a_command_that_runs_it(project, move_default, follows_old, rules, program):
    case = write_case(project, extra=f"axes: {{rules: [{rules}]}}")
    assert rerun_command(Comparison(follows_old), case).startswith(program)


@pytest.mark.parametrize("cluster", [c for name in rule_sets.rule_set_names() for c in clusters_of(name)], ids=str)
def test_every_rule_set_accepts_the_specs_that_are_generated_for_it(cluster):
    drawn = [draw(0, number, SearchSpace((cluster,), FEATURES)) for number in range(60)]
    assert {load_scenario(spec).spec.pools[0].rank.rule_set for spec, _ in drawn} == {cluster.rules}
    assert any("faults" in spec for spec, _ in drawn) == (cluster.topology == "disaggregated" or cluster.rules.polls)


def test_a_handoff_case_that_leaves_dynamos_rules_keeps_its_decode_cache_and_has_no_reserve():
    cells = load_cells(built_in("fixtures") / "handoff" / "same-prompt.case.yaml")
    moved = next(cell for cell in cells if cell.engine_type == "sglang").under("sglang-1.0")
    log = offline_log(moved.scenario)
    assert [event["status"] for event in log.events if event["kind"] == "terminal"] == ["completed"] * 2
    assert [event["missing_tokens"] for event in log.events if event["kind"] == "destination_reserved"] == [8, 0]
