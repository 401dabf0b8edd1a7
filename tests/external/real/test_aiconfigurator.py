"""`harness aiconfigurator` against direct calls. $AICONFIGURATOR_PYTHON is an interpreter that has the extra."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.spec.loading.model_config import BUILT_IN_MODELS

PYTHON = os.environ.get("AICONFIGURATOR_PYTHON") or (find_spec("aiconfigurator_core") and sys.executable)
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs the extra `aiconfigurator`, or $AICONFIGURATOR_PYTHON")

# The names are those of configurations that AIConfigurator bundles, so it asks no hub.
DIRECT = """
import sys
from aiconfigurator_core.sdk.engine import EngineHandle
name, size, backend = sys.argv[1], int(sys.argv[2]), sys.argv[3]
engine = EngineHandle.compile(name, "h200_sxm", backend, tp_size=size, moe_tp_size=size)
print(engine.predict_prefill_latency(1, 5000), engine.predict_decode_latency(1, 5000))
"""


def write_table(path, *flags):
    return CliRunner().invoke(cli, ["aiconfigurator", "--python", PYTHON, "-o", str(path), *map(str, flags)])


@pytest.mark.parametrize(
    ("model", "theirs", "size", "engine"),
    [
        ("llama-3.1-70b", "meta-llama/Meta-Llama-3.1-70B", 4, "vllm"),
        ("qwen3-30b-a3b", "Qwen/Qwen3-30B-A3B", 2, "sglang"),
    ],
)
def test_a_replay_with_the_table_has_aiconfigurators_times(tmp_path, model, theirs, size, engine):
    table = tmp_path / "table.json"
    result = write_table(
        table, "--model", model, "--gpu", "h200", "--tensor-parallel-size", size, "--engine-type", engine
    )
    assert result.exit_code == 0, result.output
    assert json.loads(table.read_text())["source"].startswith(f"{model} on {size} x h200 under {engine}, from AIC")
    direct = subprocess.run([PYTHON, "-c", DIRECT, theirs, str(size), engine], capture_output=True, check=True)
    summary = harness.replay(
        input_tokens=5000,
        output_tokens=5,
        request_count=1,
        replay_concurrency=1,
        extra_engine_args={"engine_type": engine, "timing_model": {"type": "file", "path": str(table)}},
    ).summary
    expected = [float(time) for time in direct.stdout.split()[-2:]]
    assert [summary["mean_ttft_ms"], summary["mean_tpot_ms"]] == pytest.approx(expected, rel=0.05)


def test_eight_bit_weights_and_kv_reach_it(tmp_path):
    def decode_ms(*flags):
        assert write_table(tmp_path / "table.json", *flags).exit_code == 0
        return json.loads((tmp_path / "table.json").read_text())["decode_ms"]

    plain, weights, kv = decode_ms(), decode_ms("--quantization", "fp8"), decode_ms("--kv-cache-dtype", "fp8")
    assert weights[0][0] < 0.9 * plain[0][0]
    assert kv[-1][-1] < 0.9 * plain[-1][-1]


def test_a_model_that_it_lacks_is_named(tmp_path):
    config = BUILT_IN_MODELS["llama-3.1-8b"] | {"model_type": "olmo2", "architectures": ["Olmo2ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = write_table(tmp_path / "table.json", "--model", tmp_path)
    assert (result.exit_code, (tmp_path / "table.json").exists()) == (2, False)
    assert "AIConfigurator cannot price" in result.stderr
    assert "Olmo2ForCausalLM is not supported" in result.stderr
