import json
import re
from dataclasses import astuple, replace
from pathlib import Path

import pytest

from harness.spec.loading.documents import parse_document
from harness.spec.replay import ReplaySpec
from harness.workload.scenario import load_scenario, self_contained
from tests.builders import DYNAMO
from tests.unit.spec.support import AGGREGATED, refusal, request, spec

ROOT = Path(__file__).parents[3]
ROWS = (
    '{"timestamp": 5, "input_length": 8, "output_length": 1, "hash_ids": [7], "priority": 1}\n'
    '{"timestamp": 6, "input_length": 9, "output_length": 1, "hash_ids": [7], "output_token_ids": [3]}\n'
)


def test_listed_requests_are_sped_up_but_not_shifted_or_sorted():
    requests = [request(arrival_time_ms=100, output_token_ids=[1, 2, 3]), request(id="b", arrival_time_ms=50)]
    scenario = load_scenario(ReplaySpec.model_validate(spec(requests=requests, arrival_speedup_ratio=2)))
    assert [(r.index, r.arrival_ms, r.output_length) for r in scenario.requests] == [(0, 50, 3), (1, 25, 2)]
    assert [r.id for r in load_scenario(spec(requests=requests), max_requests=1).requests] == ["a"]


def test_a_trace_is_found_beside_its_spec(tmp_path):
    (tmp_path / "t.jsonl").write_text(ROWS)
    (tmp_path / "s.yaml").write_text(f"topology: {AGGREGATED}\ntrace: {{path: t.jsonl, time_unit: s}}\n")
    assert [r.arrival_ms for r in load_scenario(tmp_path / "s.yaml").requests] == [0, 1000]


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("trace.json", ROWS, 2),
        ("trace.yaml", ROWS.split("\n")[0], 1),
        ("spec.jsonl", json.dumps(spec()), 1),
        ("spec.jsonl", json.dumps(spec(), indent=1), 1),
        ("spec", f"# a, b, c\ntopology: {AGGREGATED}\nrequests: []", 0),
    ],
)
def test_content_tells_a_spec_from_a_trace(tmp_path, name, text, count):
    (tmp_path / name).write_text(text)
    assert len(load_scenario(tmp_path / name).requests) == count


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("f", "\n", "empty"),
        ("f", '{"format": "replay-harness-events", "version": 1}\n', "an event log"),
        ("f.case.yaml", "description: d\n", "spec: required"),
    ],
)
def test_other_files_are_recognised(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    assert message in str(refusal(tmp_path / name))


def test_a_nested_spec_keeps_its_lines():
    text = f"spec:\n  topology: {AGGREGATED}\n  requests: []\n  engine:\n    rank: {{block_size: 1, rules: {DYNAMO}}}\n"
    assert str(refusal(parse_document(text, "f"), at=("spec",))).startswith("f:5: spec.engine.rank.block_size: ")


@pytest.mark.parametrize(
    "flags",
    [
        {"arrival_speedup_ratio": 3, "extra_engine_args": {"max_num_seqs": None}},
        {"replay_concurrency": 2, "prefill_engine_args": {"num_gpu_blocks": 9}, "decode_engine_args": {}},
    ],
)
def test_the_self_contained_spec_loads_back_the_same(tmp_path, flags):
    (tmp_path / "t.jsonl").write_text(ROWS)
    scenario = load_scenario(tmp_path / "t.jsonl", **flags)
    (tmp_path / "t.jsonl").unlink()
    (tmp_path / "s.json").write_text(json.dumps(self_contained(scenario)))
    again = load_scenario(tmp_path / "s.json")
    assert (again.spec, again.warnings) == (scenario.spec, ())
    listed = [replace(request, hash_ids=request.hash_ids and list(request.hash_ids)) for request in scenario.requests]
    assert list(map(astuple, again.requests)) == list(map(astuple, listed))


def test_the_manuals_example_loads():
    [text, *_] = re.findall("```yaml\n(.*?)```", (ROOT / "docs/simulating.md").read_text(encoding="utf-8"), re.DOTALL)
    scenario = load_scenario(parse_document(text, "simulating.md"))
    assert (len(scenario.requests), scenario.warnings) == (2, ())
