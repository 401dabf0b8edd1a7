import json

import pytest

from harness.errors import InputError
from harness.spec.loading.documents import Document, parse_document, validate
from harness.spec.replay import ReplaySpec
from harness.spec.router import PolicyFile
from tests.unit.spec.support import request, spec, with_rank


def problems(data):
    with pytest.raises(InputError) as caught:
        validate(ReplaySpec, data if isinstance(data, Document) else Document(data))
    return [str(problem) for problem in caught.value.problems]


def test_yaml_is_version_1_2():
    document = parse_document("a: 1e9\nb: no\nc: 010\nd: 1:30\ne: 2026-01-02\n1: ~\n", "f")
    assert document.data == {"a": 1e9, "b": "no", "c": 10, "d": "1:30", "e": "2026-01-02", "1": None}


def test_yaml_flow_style_and_merges():
    assert parse_document("{a: &a {x: 1, y: 2}, b: {<<: *a, y: 3}}", "f").data["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize("file", ["f.json", "F.JSON", "f.yaml", "<stdin>"])
def test_json_may_have_comments_and_a_comma_after_the_last_item(file):
    document = parse_document('// title\n{"a": ["//,]", "\\",}",], // why\n"b": 1, // last\n}', file)
    assert (document.data, document.line_of(["b"])) == ({"a": ["//,]", '",}'], "b": 1}, 3)


def test_known_keys_may_be_in_any_letter_case():
    text = "MaxInFlight: 2\nEngine:\n  RANK:\n    Block_Size: 0\nRequests: [{ID: a, Metadata: {ID: 1, Priority: 2}}]"
    document = parse_document(text, "f", ReplaySpec)
    requests = [{"id": "a", "metadata": {"ID": 1, "Priority": 2}}]
    assert document.data == {"max_in_flight": 2, "engine": {"rank": {"block_size": 0}}, "requests": requests}
    assert "f:4: engine.rank.block_size: must be at least 1, not 0" in problems(document)


@pytest.mark.parametrize("data", [{"max_inflight": 1}, {"version": 1, "Version": 2}, {"Notes": {"Version": 2}}])
def test_other_keys_stay_as_written(data):
    assert parse_document(json.dumps(data), "f", ReplaySpec).data == data


def test_the_names_of_models_keep_their_case():
    document = parse_document("Models: {Policy_Classes: {Policy_Classes: [{Name: Gold}]}}", "f", PolicyFile)
    assert document.data == {"models": {"Policy_Classes": {"policy_classes": [{"name": "Gold"}]}}}


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("f.yaml", "a:\n  b: 1\n  b: 2\n", "f.yaml:3: a.b: this key is given twice"),
        ("f.yaml", "a:\n  - 1\n  - .nan\n", "f.yaml:3: a[1]: must be a finite number"),
        ("f.yaml", "a: 1\n\tb: 2\n", "f.yaml:2: not valid YAML"),
        ("f.yaml", "a: 1\nb: \x01\n", "f.yaml:2: not valid YAML"),
        ("f.yaml", "a: 1\n---\nb: 2\n", "f.yaml:2: not valid YAML: expected a single document"),
        ("f.yaml", "a: !custom 1\n", "f.yaml:1: a: the tag !custom is not allowed"),
        ("f.yaml", "a: !!int x\n", "f.yaml:1: a: not a valid int"),
        ("f.yaml", "a: &a [*a]\n", "f.yaml: nested too deeply, or an alias contains itself"),
        ("f.json", '{"a": [{}, {"b": "}",\n"b": 2}]}', "f.json:2: a[1].b: this key is given twice"),
        ("f.json", '{"a": [],\n"b": [1,\nNaN]}', "f.json:3: b[1]: must be a finite number"),
        ("f.json", '{"a": 1,\n"b": }', "f.json:2: not valid JSON: Expecting value at column 6"),
        ("f.json", '{"a": [1,],\n"b": [,]}', "f.json:2: not valid JSON"),
        ("f.json", "\n", "f.json: the file is empty"),
        ("f.yaml", "# nothing", "f.yaml: the file is empty"),
        ("<stdin>", '{"a": 1,\n"b": "cut sho', "<stdin>:2: not valid JSON"),
        pytest.param("f.json", "[" * 100_000, "f.json:1: nested too deeply", id="deep"),
    ],
)
def test_bad_syntax_has_a_place(file, text, message):
    with pytest.raises(InputError) as caught:
        parse_document(text, file)
    assert str(caught.value).startswith(message)


@pytest.mark.parametrize("file", ["f.json", "f.yaml"])
def test_a_bad_field_has_its_line(file):
    text = json.dumps(with_rank(timing_model={"type": "fixed", "prefill_ms": -1, "decode_ms": 1}), indent=1)
    line = next(number for number, line in enumerate(text.split("\n"), 1) if "prefill_ms" in line)
    document = parse_document(text if file == "f.json" else text.replace('"', ""), file)
    assert problems(document) == [f"{file}:{line}: engine.rank.timing_model.prefill_ms: must be at least 0, not -1"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_rank(blok_size=4), "engine.rank.blok_size: unknown key; did you mean `block_size`?"),
        (spec(engine={"block_size": 4}), "engine.block_size: unknown key; it belongs under `rank`"),
        (
            spec(faults=[{"kind": "drop", "request": "a", "message": "cancel", "state": "new"}]),
            "faults[0].state: unknown key for this `kind`",
        ),
        (with_rank(block_size="4"), 'engine.rank.block_size: must be a whole number, not "4"'),
        (with_rank(backend="vLLM"), 'backend: must be vllm or sglang or trtllm, not "vLLM"; did you mean `vllm`?'),
        (spec(topology={"kind": "agregated"}), "did you mean `aggregated`?"),
        (spec(topology={}), "topology.kind: required, but missing"),
        (spec(topology=4), "topology: must be an object, not 4"),
        (spec(topology={"kind": "aggregated", "wokers": {}}), "workers: required, but missing; is `wokers` a misspell"),
        (spec(requests=[request(output_tokens=10**12)]), "requests[0].output_tokens: must be at most 10,000,000"),
        (spec(version=2), "version: this release reads version 1, not version 2; upgrade replay-harness"),
        ([], "must be an object, not a list"),
    ],
)
def test_shape_errors_say_what_to_do(data, message):
    [problem] = problems(data)
    assert message in problem


def test_a_fault_in_every_request_does_not_flood():
    found = problems(spec(requests=[request(id=number) for number in range(100)]))
    assert (len(found), found[-1]) == (21, "and 80 more")
