import re

import pytest

from harness.conformance.cases import load_cells
from harness.conformance.expectations import check_expectations
from harness.conformance.layout import locate
from harness.errors import InputError
from harness.events.log import FIELDS
from harness.replayer.run import offline_log
from harness.spec.case import Pattern
from harness.util.package_data import built_in
from tests.integration.plugin.support import BOTH_MODES, EXPECT_LINE, case_text


def cells_of(tmp_path, text):
    path = tmp_path / "a.case.yaml"
    path.write_text(text)
    return load_cells(path)


def test_axes_reach_the_spec_and_capture_is_on(tmp_path):
    cells = cells_of(tmp_path, case_text(extra=BOTH_MODES, handoff=True))
    assert [cell.id for cell in cells] == ["a.vllm.full_prompt", "a.vllm.destination_missing"]
    specs = [cell.scenario.spec for cell in cells]
    assert [spec.pools[0].rank.kv_transfer_timing_mode for spec in specs] == ["full_prompt", "destination_missing"]
    assert all(spec.capture.tokens and spec.capture.blocks for spec in specs)


def test_an_axis_replaces_the_value_in_a_pool_of_its_own(tmp_path):
    text = case_text(extra="axes: {engine_type: [vllm]}", handoff=True)
    own = "  engine:\n    decode: {rank: {backend: sglang, block_size: 4}}\n"
    (cell,) = cells_of(tmp_path, text.replace("  engine:\n", own))
    assert [pool.rank.backend for pool in cell.scenario.spec.pools] == ["vllm", "vllm"]


def test_only_limits_an_expectation_to_its_cells(tmp_path):
    expect = "{events: [{kind: token}, {kind: placed, only: {timing_mode: destination_missing}}]}"
    cells = cells_of(tmp_path, case_text(expect, BOTH_MODES, handoff=True))
    assert [[e.kind for e in cell.expectations.values()] for cell in cells] == [["token"], ["token", "placed"]]


@pytest.mark.parametrize(
    ("expect", "field", "message"),
    [
        ("{}", "expect", "at least one expectation"),
        ("{requests: [{id: warm}]}", "requests", "expects nothing"),
        ("{requests: [{id: worm, status: failed}]}", "id", "no request 'worm'; did you mean `warm`"),
        ("{requests: [{id: warm, state: failed}]}", "state", ""),
        ("{events: [{kind: preempt, count: 0}]}", "kind", "preempted"),
        ("{events: [{kind: terminal, status: done, count: 0}]}", "status", "completed"),
        ("{events: [{kind: token, status: failed, count: 0}]}", "status", "no such field"),
        ("{events: [{kind: kv_removed, request: warm, count: 0}]}", "request", "no such field"),
        ("{events: [{kind: token, pool: decode, count: 0}]}", "pool", "no decode pool"),
        ("{events: [{kind: token, worker: 1, count: 0}]}", "worker", "no worker 1"),
        ("{events: [{kind: token, count: 1, at_ms: [1]}]}", "count", "not both"),
        ("{events: [{kind: token, only: {engine_type: sglang}}]}", "only", "matches no combination"),
        ("{order: [{sequence: [{kind: token}, {kind: token, request: x}]}]}", "request", "no request 'x'"),
    ],
)
def test_an_expectation_that_could_not_fail_is_refused(tmp_path, expect, field, message):
    with pytest.raises(InputError) as error:
        cells_of(tmp_path, case_text(expect))
    problem = error.value.problems[0]
    assert problem.file.endswith("a.case.yaml")
    assert problem.line == EXPECT_LINE
    assert field in problem.field
    assert message in problem.message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (case_text(extra=BOTH_MODES), "needs a disaggregated topology"),
        (case_text(extra="axes: {engine_type: [vllm, vllm]}"), "has a value twice"),
        (case_text(extra="version: 2"), "version"),
        (case_text().replace("id: cold", "id: warm"), r"a\.case\.yaml:10: spec\.requests"),
        (
            case_text("{events: [{kind: token, only: {timing_mode: full_prompt}}]}", BOTH_MODES, handoff=True),
            "no expectation applies to vllm with destination_missing",
        ),
    ],
    ids=["mode without handoff", "repeated value", "version", "rule of the spec", "bare cell"],
)
def test_a_wrong_case_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        cells_of(tmp_path, text)


def test_a_pattern_can_name_every_field_of_the_log():
    in_log = {field for fields in FIELDS.values() for field in fields}
    assert set(Pattern.model_fields) == in_log - {"reason", "requests", "until_ms", "count"} | {"kind", "request"}


def test_a_fixtures_folder_above_the_project_is_not_the_projects(tmp_path):
    project = tmp_path / "fixtures" / "project"
    (project / ".git").mkdir(parents=True)
    assert locate(project / "cases" / "a.case.yaml") == (project / "cases" / "golden", "a")
    assert locate(project / "fixtures" / "x" / "a.case.yaml") == (project / "golden", "x/a")


def test_the_case_in_the_manual_meets_its_expectations(tmp_path):
    manual = (built_in("fixtures").parent / "docs" / "conformance.md").read_text()
    cells = cells_of(tmp_path, re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    assert [list(check_expectations(offline_log(c.scenario), c.expectations).broken) for c in cells] == [[], []]


def test_an_axis_reaches_a_pool_whose_engine_is_all_defaults(tmp_path):
    path = tmp_path / "a.case.yaml"
    path.write_text(case_text(extra=BOTH_MODES, handoff=True).replace("  engine:\n", "  engine:\n    prefill: {}\n"))
    modes = [cell.scenario.spec.pools[0].rank.kv_transfer_timing_mode for cell in load_cells(path)]
    assert modes == ["full_prompt", "destination_missing"]
