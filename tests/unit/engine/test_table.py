"""The timing model `table`, and the command that writes one, as far as that needs no AIConfigurator."""

import json
import sys
import venv

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.cli import cli
from harness.engine.pricing import make_timing
from harness.engine.roofline import attention_pairs
from harness.errors import InputError
from harness.spec.engine import RankConfig
from tests.builders import aggregated, token_times
from tests.oracles.parity.support import seeded

TABLE = {
    "type": "table",
    "prefill_tokens": [2, 10, 20],
    "prefill_context": [0, 10],
    "prefill_ms": [[100, 102], [108, 118], [138, 158]],
    "decode_requests": [1, 3],
    "decode_context": [2, 12, 22],
    "decode_ms": [[10, 20, 21], [14, 44, 47]],
}


def timing(**rank):
    return make_timing(RankConfig.model_validate({"timing_model": TABLE, **rank}))


def pass_ms(chunks, decodes=0, context=0):
    pairs = sum(attention_pairs(first, first + size) for first, size in chunks)
    earlier, tokens = map(sum, zip(*chunks, strict=True))
    return timing().mixed(len(chunks), tokens, earlier, pairs, decodes, context)


@pytest.mark.parametrize("rules", ["vllm-0.36", "dynamo-1.5"])
def test_a_chunk_pays_for_its_earlier_context(rules):
    spec = aggregated([(0, 20, 2)], timing_model=TABLE, max_num_batched_tokens=10, rules=rules)
    assert token_times(spec) == [pytest.approx([108 + 118, 108 + 118 + 20.9])]


@pytest.mark.parametrize(
    ("context", "batch", "expected"),
    [(1, 1, 10), (7, 1, 15), (24, 2, 32), (32, 1, 22), (60, 5, 68)],
    ids=["below", "between-columns", "between-rows", "past-the-columns", "past-the-rows"],
)
def test_a_decode_step_is_interpolated(context, batch, expected):
    assert timing().decode(context, batch) == pytest.approx(expected)


def test_a_mixed_pass_is_one_prefill_plus_the_context_of_its_decodes():
    before = (attention_pairs(5, 14) - attention_pairs(0, 10)) / 9
    assert pass_ms([(5, 9)], 1, 12) == pytest.approx(108 + before + (20 - 10))


def test_short_prompts_together_attend_less_than_a_long_one():
    assert pass_ms([(0, 10)]) < pass_ms([(0, 10), (0, 10)]) < pass_ms([(0, 20)])


def test_drafts_are_computed_but_read_no_more_context():
    assert timing(aic_nextn=2).decode(12, 1) == pytest.approx(20 + (14 - 10))


@seeded(200)
@given(st.integers(1, 9), st.integers(1, 30), st.integers(1, 40), st.sampled_from([1.0, 3.0]))
def test_a_fast_forward_has_the_durations_of_single_passes(batch, more, passes, speedup):
    table, context = timing(speedup_ratio=speedup), batch - 1 + more
    single = [table.decode(context + batch * step, batch) for step in range(passes)]
    assert table.decodes(context, batch, passes).tolist() == single == sorted(single)
    assert table.shortest_decode <= single[0]


@seeded(200)
@given(st.integers(0, 40), st.integers(2, 40), st.integers(0, 5), st.integers(1, 40))
def test_more_tokens_or_context_never_take_less_time(first, size, decodes, mean):
    took = pass_ms([(first, size)], decodes, decodes * mean)
    assert pass_ms([(first + 1, size)], decodes, decodes * mean) >= took
    assert pass_ms([(first, size + 1)], decodes, decodes * mean) >= took
    assert pass_ms([(first, size)], decodes, decodes * (mean + 1)) >= took


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"decode_context": [2, 2, 22]}, "decode_context: must increase"),
        ({"prefill_ms": [[1, 2], [3, 4]]}, "prefill_ms: must have 3 rows of 2 values"),
        ({"decode_ms": [[10, 20, 21], [14, 19, 47]]}, r"decode_ms\[1\]\[1\]: must be at least 20"),
        ({"decode_ms": [[10, 20, 19], [14, 44, 47]]}, r"decode_ms\[0\]\[2\]: must be at least 20"),
        ({"decode_ms": [[-1, 20, 21], [14, 44, 47]]}, r"decode_ms\[0\]\[0\]: "),
        ({"decode_requests": [1]}, "decode_requests: "),
    ],
)
def test_a_bad_table_is_refused_in_a_spec_and_in_a_file(tmp_path, change, error):
    (path := tmp_path / "table.json").write_text(json.dumps(TABLE | change))
    for model in (TABLE | change, {"type": "file", "path": str(path)}):
        with pytest.raises(InputError, match=error):
            harness.replay(aggregated([(0, 8, 1)], timing_model=model))
    assert CliRunner().invoke(cli, ["validate", str(path)]).exit_code == 2


def test_the_summary_names_the_source_of_a_table_in_a_file(tmp_path):
    (path := tmp_path / "table.json").write_text(json.dumps(TABLE | {"source": "my bench"}))
    spec = aggregated([(0, 8, 1)], timing_model={"type": "file", "path": "table.json"})
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    assert " table of my bench\n" in CliRunner().invoke(cli, ["replay", str(tmp_path / "spec.json")]).stdout
    assert "a timing model" in CliRunner().invoke(cli, ["validate", str(path)]).stdout


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--gpu rtx-4090", "AIConfigurator has no data for rtx-4090, only for h100"),
        ('--gpu {"name":"h100","memory_gb":80,"bandwidth_gb_s":1,"tflops":1}', "no data for"),
        ("--model llama-3.1-70b", "does not fit"),
    ],
)
def test_the_command_refuses_what_it_cannot_price(flags, error):
    result = CliRunner().invoke(cli, ["aiconfigurator", *flags.split()])
    assert (result.exit_code, error in result.stderr) == (2, True)


def test_a_missing_aiconfigurator_names_the_extra(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    result = CliRunner().invoke(cli, ["aiconfigurator"])
    assert (result.exit_code, "replay-harness[aiconfigurator]" in result.stderr) == (2, True)
