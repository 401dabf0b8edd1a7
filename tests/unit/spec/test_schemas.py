import copy
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import ValidationError

from harness.errors import InputError
from harness.schemas import NAMES, file_name, schema, schema_text
from harness.spec.case import Case
from harness.spec.replay import ReplaySpec
from harness.workload.scenario import load_scenario, self_contained
from tests.unit.spec.support import DISAGGREGATED, request, spec, with_rank
from tests.unit.spec.test_rules import with_profile

SCHEMAS = Path(__file__).parents[3] / "schemas"
MODELS = {"spec": ReplaySpec, "case": Case}

SPECS = [
    ReplaySpec.model_validate(data).model_dump()
    for data in (
        with_profile() | {"requests": [request(hash_ids=[1], output_token_ids=[2], metadata={"k": [1]})]},
        with_rank(timing_model={"type": "fixed", "prefill_ms": 1, "decode_ms": 2}) | {"trace": {"path": "t"}},
        spec(topology=DISAGGREGATED, engine={"decode": {"rank": {"native_host_offload": {"num_host_blocks": 1}}}}),
    )
]
EXPECT = {
    "requests": [{"id": "a", "status": "completed", "only": {"engine_type": "vllm"}}],
    "events": [{"kind": "admitted", "at_ms": [0]}],
    "order": [{"sequence": [{"kind": "arrived"}, {"kind": "terminal"}]}],
}
CASE = {"description": "d", "axes": {"engine_type": ["vllm"]}, "spec": spec(), "expect": EXPECT}
VALID = {"spec": SPECS, "case": [Case.model_validate(CASE).model_dump(exclude={"spec"}) | {"spec": spec()}]}

EDGES = [sign * 2**bits + step for bits in (0, 32, 40, 63, 64) for step in (-1, 0, 1) for sign in (1, -1)]
AWKWARD = [None, True, 1.0, 0.5, -0.0, 1e300, 2.0**63, 2.0**64, 10**15 + 1, "", "4", "a\n", "fixed", "sglang", [], {}]
VALUES = st.sampled_from(AWKWARD + EDGES) | st.integers() | st.floats(allow_nan=False, allow_infinity=False)


@cache
def validator(name):
    return Draft202012Validator(schema(name))


def pydantic_accepts(name, document):
    try:
        MODELS[name].model_validate(document)
    except ValidationError:
        return False
    return True


def slots(value):
    """Every (container, key) in a document."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@st.composite
def mutants(draw, name):
    document = copy.deepcopy(draw(st.sampled_from(VALID[name])))
    places = list(slots(document))
    container, key = places[draw(st.integers(0, len(places) - 1))]
    change = draw(st.sampled_from(["replace", "replace", "replace", "wrap", "remove", "add"]))
    if change == "remove":
        del container[key]
    elif change == "add" and isinstance(container, dict):
        container["stranger"] = draw(VALUES)
    else:
        container[key] = [container[key]] if change == "wrap" else draw(VALUES)
    return document


@pytest.mark.parametrize("name", NAMES)
def test_each_schema_is_valid_in_its_dialect(name):
    validator(name).check_schema(schema(name))


@pytest.mark.parametrize("name", NAMES)
def test_the_stored_schema_has_not_drifted(name):
    stored = (SCHEMAS / file_name(name)).read_text(encoding="utf-8")
    assert stored == schema_text(name), "run `harness schema --output-dir schemas`"


@pytest.mark.parametrize("name", MODELS)
def test_both_accept_the_valid_documents(name):
    assert all(validator(name).is_valid(document) and pydantic_accepts(name, document) for document in VALID[name])


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=300, derandomize=True, deadline=None)
@given(data=st.data())
def test_jsonschema_and_pydantic_agree(name, data):
    document = data.draw(mutants(name))
    # JSON Schema cannot tell an integer from a float that may have lost digits. The loader can, and refuses the float.
    rounded = any(isinstance(place[key], float) and 2**53 <= place[key] < 2**64 for place, key in slots(document))
    allowed = validator(name).is_valid(document)
    assert pydantic_accepts(name, document) in ({allowed, False} if rounded else {allowed})


@settings(max_examples=300, derandomize=True, deadline=None)
@given(mutants("spec"))
def test_any_spec_loads_or_is_refused_with_a_field(document):
    try:
        scenario = load_scenario(document)
    except InputError as error:
        assert all(problem.field for problem in error.problems)  # noqa: PT017
    else:
        written = self_contained(scenario)
        assert self_contained(load_scenario(written)) == written


def test_a_self_contained_spec_is_in_the_schema():
    scenario = load_scenario(with_profile(), extra_engine_args={"max_num_seqs": None})
    assert validator("spec").is_valid(self_contained(scenario))
