"""`harness hunt` and `harness compare --shrink`, as a user meets them."""

import json
import resource
import shlex
from pathlib import Path

import pytest

from harness.conformance.cases import load_cells
from harness.errors import InputError, UnsupportedError
from harness.tools.hunt.case_file import write_case
from harness.tools.hunt.known import filter_known, load_known_entries
from harness.tools.hunt.oracle import Comparison, findings_in, open_oracle
from harness.util.package_data import built_in
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO, aggregated
from tests.oracles.faulty import FAULTY
from tests.oracles.parity.support import needs_dynamo

FOUND = Path("fixtures/found")


def printed_command(result):
    program, *words = shlex.split(result.stdout.rpartition("Reproduce: ")[2])
    assert program == "pytest"
    return words


def test_the_case_fails_by_the_printed_command_and_passes_a_plain_run(harness, pytester):
    result = harness("hunt", "--against", "leak-on-cancel", "--rules", DYNAMO, "--max-seconds", "600")
    assert result.exit_code == 1
    assert "[workers-drained] in leak-on-cancel" in result.stdout
    (cell,) = load_cells(FOUND / "workers-drained.case.yaml")
    assert len(cell.scenario.requests) <= 2
    assert len(cell.scenario.spec.faults) == 1

    rerun = pytester.runpytest_inprocess(*printed_command(result))
    rerun.assert_outcomes(failed=1)
    rerun.stdout.fnmatch_lines(["[[]workers-drained[]]*"])
    assert pytester.runpytest_inprocess("--conformance").ret == 0


def test_the_same_seed_gives_the_same_case_and_no_file_is_overwritten(harness):
    mine, golden = FOUND / "workers-drained.case.yaml", Path("golden/found/workers-drained-2.vllm.jsonl")
    for path in (mine, golden):
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    first, second = (harness("hunt", "--against", "partial-block-leaks", "--max-seconds", "600") for _ in range(2))
    assert first.stdout == second.stdout
    assert {path.name for path in FOUND.iterdir()} == {mine.name, "workers-drained-3.case.yaml"}
    assert mine.read_text() == golden.read_text() == "mine"


def test_a_case_that_cannot_be_written_is_printed(harness):
    Path("fixtures").write_text("in the way")
    result = harness("hunt", "--against", "partial-block-leaks", "--max-seconds", "600")
    assert result.exit_code == 1
    assert "cannot write" in result.stderr
    assert "input_tokens: 1" in result.stdout


def test_a_full_disk_leaves_no_empty_case(pytester):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        with pytest.raises(InputError, match="File too large"):
            write_case("version: 1", "exact")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(FOUND.iterdir())


def test_a_hunt_that_judged_nothing_is_no_pass(harness, add_target):
    def refuse(scenario):
        raise UnsupportedError("never")

    result = harness("hunt", "--against", add_target("refusing", refuse), "--max-seconds", "600")
    assert (result.exit_code, result.stdout.partition(":")[0]) == (3, "NO VERDICT")
    assert "- 6: never" in result.stdout


def test_a_hanging_program_does_not_outlast_the_hunt(harness):
    result = harness("hunt", "--against", "command:sleep 900", "--max-seconds", "0.3", "--target-timeout", "900")
    assert result.exit_code == 3
    assert "did not end in time" in result.stdout


def test_a_known_divergence_is_skipped_and_the_hunt_goes_on(harness, add_target):
    def two_bugs(scenario):
        is_vllm = scenario.spec.pools[0].rank.backend == "vllm"
        return FAULTY["partial-block-leaks" if is_vllm else "one-token-too-many"].run(scenario)

    entry = {"target": "two*", "rules": ["workers-drained", "exact"], "reason": "It leaks."}
    Path("known.json").write_text(json.dumps({"version": 1, "divergences": [entry]}))
    name = add_target("twofold", two_bugs)
    result = harness("hunt", "--against", name, "--rules", DYNAMO, "--known", "known.json", "--max-seconds=600")
    assert result.exit_code == 1
    assert [path.name for path in FOUND.iterdir()] == ["output-bounded.case.yaml"]


def test_an_entry_with_cells_skips_only_specs_like_them(pytester):
    entry = {"target": "*", "cells": ["handoff/deadlock.vllm"], "rules": ["no-stall", "exact"], "reason": "Known."}
    Path("known.json").write_text(json.dumps({"version": 1, "divergences": [entry]}))
    known_entries = load_known_entries(["known.json"], "any")

    def left(target, case):
        scenario = load_cells(built_in("fixtures") / f"{case}.case.yaml")[0].scenario
        with open_oracle(Comparison(target)) as oracle:
            verdict = oracle.judge(scenario)
        assert verdict.findings[0].rule == "no-stall"
        return filter_known(verdict, scenario, oracle, known_entries)[0]

    assert not left("vllm-deadlock-stands", "handoff/tight-destination")
    assert left("oversized-prompt-blocks-the-queue", "limits/prompt-never-fits")


@needs_dynamo
def test_a_known_stall_beyond_the_time_limit_is_skipped():
    scenario = load_scenario(aggregated([(0, 4, 9)], block_size=4, num_gpu_blocks=2) | {"max_sim_time_ms": 0})
    with open_oracle(Comparison("dynamo-offline")) as oracle:
        (stall,) = findings_in(verdict := oracle.judge(scenario))
    assert "cannot finish even without the time limit" in stall.message
    assert filter_known(verdict, scenario, oracle, load_known_entries(["builtin"], "dynamo-offline"))[0] == []


def test_a_hunt_of_the_replayer_against_itself_is_refused(harness):
    result = harness("hunt", "--against", "offline")
    assert (result.exit_code, "agrees with itself" in result.stderr) == (2, True)


def test_a_long_trace_that_was_not_shrunk_in_time_becomes_a_spec(harness):
    workload = "--input-tokens=3", "--output-tokens=1", "--request-count=201", "--arrival-interval-ms=50"
    result = harness(
        "compare", *workload, "--target=partial-block-leaks", "--against=offline", "--shrink", "--max-seconds=.001"
    )
    assert "cut short" in result.stdout
    assert [path.name for path in FOUND.iterdir()] == ["workers-drained.json"]
    resumed = harness(*shlex.split(result.stdout.rpartition("Reproduce: harness")[2]))
    assert "Shrunk from 201 to 1 request" in resumed.stdout


def test_compare_cuts_a_trace_down_to_the_requests_that_matter(harness, pytester):
    rows = [{"timestamp": 50 * n, "input_length": 130, "output_length": 3, "hash_ids": [n]} for n in range(40)]
    rows[34]["hash_ids"] = rows[6]["hash_ids"]
    Path("trace.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    words = (
        "compare",
        "trace.jsonl",
        f"--rules={DYNAMO}",
        "--num-workers=4",
        "--against",
        "offline",
        "--shrink",
        "--target",
    )
    assert harness(*words, "honest").exit_code == 0
    assert not FOUND.exists()

    result = harness(*words, "reuse-off-by-one-token")
    assert result.exit_code == 1
    (cell,) = load_cells(FOUND / "reuse-whole-blocks.case.yaml")
    assert [request.id for request in cell.scenario.requests] == ["request_7", "request_35"]
    assert cell.scenario.spec.pools[0].workers.initial_workers == 1
    pytester.runpytest_inprocess(*printed_command(result)).assert_outcomes(failed=1)
