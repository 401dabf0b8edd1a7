import json
from itertools import pairwise
from random import Random
from struct import pack

import jsonschema
import pytest
from click.testing import CliRunner
from xxhash import xxh3_64_intdigest

import harness
from harness.cli import cli
from harness.rule_sets import RULE_SETS
from harness.schemas import schema
from harness.testing.strategies import seeded_spec
from tests.builders import aggregated, disaggregated

ENGINES = ["vllm", "sglang", "trtllm"]
EVICTION = aggregated([(0, 9, 2), (20, 11, 1)], num_gpu_blocks=4)


def kv_data(artifacts):
    return [entry["event"]["data"] for entry in artifacts.kv_events()]


def stored_blocks(artifacts):
    return [block for data in kv_data(artifacts) if "stored" in data for block in data["stored"]["blocks"]]


def with_prompt(tokens, **rank):
    spec = aggregated([(0, len(tokens), 1)], **rank)
    spec["requests"][0]["input_token_ids"] = tokens
    return spec


def test_the_hashes_of_a_known_prompt():
    assert stored_blocks(harness.worker_artifacts(with_prompt([5, 5, 5, 5, 6, 6, 6, 6, 7]))) == [
        {"tokens_hash": 3680150612935552118, "block_hash": 3680150612935552118},
        {"tokens_hash": 2369005331082339589, "block_hash": 6271747034743628777},
    ]


def test_token_hashes_equal_dynamos():
    core = pytest.importorskip("dynamo._core", reason="needs the `dynamo` extra")
    random = Random(1)
    for _ in range(60):
        # XXH3 changes its method at 16, 128 and 240 bytes, and again at 1,024.
        size = random.choice([2, 3, 4, 5, 16, 32, 33, 60, 61, 64, 256, 512])
        tokens = [random.getrandbits(32) for _ in range(random.randint(size, 5 * size))]
        blocks = stored_blocks(harness.worker_artifacts(with_prompt(tokens, block_size=size)))
        assert [block["tokens_hash"] for block in blocks] == core.compute_block_hash_for_seq(tokens, size)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_file_equals_its_golden_and_fits_its_schema(engine, tmp_path, snapshot):
    rows = [(0, 9, 4, [7, 8, 9]), (1, 9, 2, [7, 3, 4]), (2, 5, 0, [5, 6]), (60, 15, 2, [1, 2, 10, 11])]
    harness.worker_artifacts(aggregated(rows, backend=engine, num_gpu_blocks=6)).write(tmp_path / "a.json")
    text = (tmp_path / "a.json").read_text()
    jsonschema.validate(json.loads(text), schema("artifacts"))
    assert text == snapshot


@pytest.mark.parametrize(
    ("visibility", "times"), [("native", [12, 32, 32]), ("pass-end", [12, 32, 32]), ("pass-start", [0, 20, 20])]
)
@pytest.mark.parametrize("rules", ["dynamo-1.5", "vllm-0.36"])
def test_visibility_moves_only_the_times_of_kv_events(rules, visibility, times):
    spec = aggregated([(0, 9, 2), (20, 11, 1)], num_gpu_blocks=4, rules=rules)
    native, shifted = harness.worker_artifacts(spec), harness.worker_artifacts(spec, visibility=visibility)
    assert [entry["observed_at_ms"] for entry in shifted.kv_events()] == times
    assert kv_data(shifted) == kv_data(native)
    assert list(shifted.outputs()) == list(native.outputs())


def test_a_pass_that_the_time_limit_cuts_off_shows_only_at_its_start():
    spec = EVICTION | {"max_sim_time_ms": 25}
    counts = [len(kv_data(harness.worker_artifacts(spec, visibility=v))) for v in ("pass-start", "pass-end")]
    assert counts == [3, 1]


@pytest.mark.parametrize("rules", RULE_SETS, ids=lambda rules: f"{rules.name}-{rules.engine_type}")
def test_random_runs_agree_with_the_plain_replay_and_keep_a_sound_index(rules):
    removals = 0
    for seed in range(25):
        spec = seeded_spec(seed, rules.engine_type, "aggregated", rules=rules.name)
        spec["topology"]["workers"]["initial_workers"] = spec["engine"]["dp_size"] = 1
        for request in spec["requests"]:
            request.pop("dp_rank", None)
        artifacts = harness.worker_artifacts(spec)
        outputs = list(artifacts.outputs())
        assert all(a["observed_at_ms"] <= b["observed_at_ms"] for a, b in pairwise(outputs))
        for row in harness.replay(spec).rows():
            own = [entry for entry in outputs if entry["request_id"] == row["request_id"]]
            assert sum(entry["token_id"] is not None for entry in own) == row["output_length"]
            ends = [(entry["observed_at_ms"], entry["rejected"]) for entry in own if entry["completed"]]
            assert ends == [(row["terminal_time_ms"], row["terminal_status"] != "completed")]
        index = set()
        for data in kv_data(artifacts):
            for gone in data.get("removed", {}).get("block_hashes", ()):
                index.remove(gone)
                removals += 1
            parent = data.get("stored", {}).get("parent_hash")
            for block in data.get("stored", {}).get("blocks", ()):
                own = block["tokens_hash"]
                parent = own if parent is None else xxh3_64_intdigest(pack("<QQ", parent, own), 1337)
                assert block["block_hash"] == parent
                assert parent not in index
                index.add(parent)
    assert removals


def test_a_prompt_that_is_only_a_length_never_takes_the_hash_of_another():
    spec = aggregated([(0, 2, 1), (0, 2, 1, [9])], backend="sglang", block_size=1)
    hashes = [block["block_hash"] for block in stored_blocks(harness.worker_artifacts(spec))]
    assert len(set(hashes)) == len(hashes) == 6


def test_each_block_of_a_speculative_burst_is_an_event():
    spec = aggregated([(0, 2, 7)], block_size=2, aic_nextn=5, aic_nextn_accept_rates="1,1,1,1,1")
    events = list(harness.worker_artifacts(spec).kv_events())
    assert [(e["observed_at_ms"], len(e["event"]["data"]["stored"]["blocks"])) for e in events[:3]] == [(12, 1)] * 3


def test_blocks_carry_their_tokens_on_request():
    artifacts = harness.worker_artifacts(with_prompt(list(range(10, 19)), emit_kv_events=True, emit_kv_token_ids=True))
    assert [block["token_ids"] for block in stored_blocks(artifacts)] == [[10, 11, 12, 13], [14, 15, 16, 17]]
    assert artifacts.warnings == []


def test_a_turn_that_extends_a_prompt_is_hashed_with_its_history():
    spec = aggregated([(0, 3, 2), (0, 4, 1)], emit_kv_token_ids=True)
    spec["requests"][0] |= {"input_token_ids": [1, 2, 3], "output_token_ids": [4, 5]}
    spec["requests"][1] |= {"input_token_ids": [6, 7, 8, 9], "follows": {"request_id": "r0", "extends_prompt": True}}
    blocks = stored_blocks(harness.worker_artifacts(spec))
    assert [block["token_ids"] for block in blocks] == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_output_tokens_are_drawn_session_by_session():
    def tokens(spec):
        return {entry["request_id"]: entry["token_id"] for entry in harness.worker_artifacts(spec).outputs()}

    apart, joined = aggregated([(0, 4, 1)] * 3), aggregated([(0, 4, 1)] * 3)
    joined["requests"][2]["follows"] = {"request_id": "r0"}
    assert tokens(apart) == {"r0": 952584220, "r1": 694593853, "r2": 2967053780}
    assert tokens(joined) == {"r0": 952584220, "r2": 694593853, "r1": 2967053780}


def test_a_graph_is_numbered_in_the_order_of_its_ids():
    spec = aggregated([(0, 4, 1, [7]), (20, 4, 1, [8])], emit_kv_token_ids=True)
    for request, name in zip(spec["requests"], "ba", strict=True):
        request |= {"id": name, "play_id": name}
    artifacts = harness.worker_artifacts(spec)
    assert [block["token_ids"][0] for block in stored_blocks(artifacts)] == [1, 0]
    assert [entry["token_id"] for entry in artifacts.outputs()] == [694593853, 952584220]


@pytest.mark.parametrize(("groups", "tokens"), [(0, [0, 1, 2, 4, 5, 6]), (1, [0, 1, 2, 4])])
def test_a_synthetic_prompt_has_a_token_for_each_block(groups, tokens):
    options = {"input_tokens": 13, "output_tokens": 1, "request_count": 2, "arrival_interval_ms": 50}
    options |= {"shared_prefix_ratio": groups / 2, "num_prefix_groups": groups}
    spec = {key: aggregated([], emit_kv_token_ids=True)[key] for key in ("topology", "engine")}
    blocks = stored_blocks(harness.worker_artifacts(spec | {"synthetic": options}))
    assert [block["token_ids"] for block in blocks] == [[token] * 4 for token in tokens]


SCALED = {"adapters": {"scaling": {"provider": "dynamo_planner"}}}


@pytest.mark.parametrize(
    ("spec", "need"),
    [
        (aggregated([(0, 4, 1)], workers=2), "one worker, not 2"),
        (aggregated([(0, 4, 1)], dp_size=2), "`dp_size` of 1"),
        (disaggregated([(0, 4, 1)]), "an aggregated topology"),
        (aggregated([(0, 4, 1)]) | SCALED, "without scaling"),
    ],
)
def test_anything_but_one_engine_is_refused(spec, need):
    with pytest.raises(harness.UnsupportedError, match=need):
        harness.worker_artifacts(spec)


def test_an_unknown_visibility_is_refused():
    with pytest.raises(harness.InputError, match="native, pass-start or pass-end"):
        harness.worker_artifacts(EVICTION, visibility="start")


def test_the_command_writes_the_document_and_spares_its_input_and_an_old_file(tmp_path):
    source, old = tmp_path / "spec.json", tmp_path / "old.json"
    source.write_text(json.dumps(EVICTION))
    old.write_text("old")

    def run(*arguments):
        return CliRunner().invoke(cli, ["artifacts", str(source), *map(str, arguments)])

    document = json.loads(run("--visibility", "pass-start").stdout)
    assert (document["kv_event_visibility"], document["kv_events"][1]["observed_at_ms"]) == ("pass-start", 20)
    assert run("-o", source).exit_code == run("-o", old, "--num-workers", 2).exit_code == 2
    assert (json.loads(source.read_text()), old.read_text()) == (EVICTION, "old")
