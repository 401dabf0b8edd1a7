"""One sweep from a model, GPUs and prices to the cheapest fleet."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest

import harness
from harness.spec.loading.model_config import BUILT_IN_MODELS
from tests.integration.sweep.support import invoke, report

pytestmark = pytest.mark.usefixtures("runs")

REAL = ("--rules", "vllm-0.36")
GRID = (
    *REAL,
    "--model=llama-3.1-70b",
    "--vary=gpu=h100,b200",
    "--vary=tensor-parallel-size=1,4",
    "--vary=pools=2,1p1d",
)


def test_a_point_is_the_replay_of_its_hardware_and_pools(trace):
    _, found = report(trace, *GRID)
    point = found["points"][3]
    assert point["settings"] == {"gpu": "h100", "tensor-parallel-size": 4, "pools": "1p1d"}
    sides = {"prefill_engine_args": {}, "decode_engine_args": {}}
    alone = harness.replay(trace, rules="vllm-0.36", model="llama-3.1-70b", gpu="h100", tensor_parallel_size=4, **sides)
    assert (point["gpus"], point["summary"]["mean_ttft_ms"]) == (8, alone.summary["mean_ttft_ms"])


def test_the_model_reaches_aggregated_points_beside_pools_with_their_own_hardware(trace):
    sides = ('--prefill-engine-args={"gpu": "b200"}', "--decode-engine-args={}")
    grid = (trace, "--model=qwen3-32b", "--gpu=h200", *sides, "--vary=pools=2,1p1d")
    whole, split = report(*grid)[1]["points"]
    assert whole["timing"] == "roofline of qwen3-32b on 1 x h200"
    assert split["timing"] == "roofline of qwen3-32b on 1 x b200 and roofline of qwen3-32b on 1 x h200"
    assert "has no effect on aggregated points" in whole["warnings"][0]
    whole, again = report(*grid, '--extra-engine-args={"tensor_parallel_size": 2}')[1]["points"]
    assert (whole["gpus"], whole["warnings"], again) == (4, [], split)


def test_pools_changes_only_the_numbers_of_workers(trace, runs):
    prefill, decode = ({"initial_workers": 1, "startup_delay_ms": delay} for delay in (10, 20))
    topology = {"kind": "disaggregated", "handoff_latency_ms": 500, "prefill": prefill, "decode": decode}
    Path("spec.json").write_text(json.dumps({"topology": topology, "trace": {"path": str(trace)}}))
    report("spec.json", "--vary=pools=1p2d,3")
    assert [job.spec["topology"] for (job,) in runs] == [
        topology | {"decode": decode | {"initial_workers": 2}},
        {"kind": "aggregated", "workers": decode | {"initial_workers": 3}},
    ]


def test_points_under_different_default_timings_are_not_ranked(trace):
    grid = (trace, "--vary=backend=vllm,trtllm")
    for sla, status in (((), 0), (("--sla-ttft-ms=1e6",), 2)):
        result = invoke(*grid, *sla)
        assert result.exit_code == status
        assert "from the default polynomial and from the default roofline" in result.stderr
    result = invoke(*grid, "--sla-ttft-ms=1e6", "--model=qwen3-8b")
    assert (result.exit_code, "do not compare" in result.stderr) == (0, False)


def test_gpus_that_are_too_small_are_an_answer_and_no_failure(trace):
    status, found = report(trace, *GRID, "--sla-ttft-ms=1e6")
    assert (status, [point.get("fits", True) for point in found["points"]]) == (0, [False] * 2 + [True] * 6)
    assert invoke(trace, *REAL, "--model=llama-3.1-70b", "--vary=gpu=h100,l4").exit_code == 2


@pytest.mark.parametrize(("b200", "winner", "price"), [(5, "b200", 10), (9, "h100", 16)])
def test_prices_decide_which_fleet_is_cheapest(trace, b200, winner, price):
    _, found = report(trace, *GRID, "--sla-ttft-ms=1e6", "--price=H100=2", f"--price=b200={b200}")
    [answer] = found["answers"]
    assert (answer["settings"]["gpu"], found["points"][answer["point"]]["price"]) == (winner, price)


def test_the_answer_says_why_requests_were_lost(trace):
    result = invoke(trace, *REAL, "--vary=max_model_len=100", "--sla-ttft-ms=1e6")
    assert "max_model_len" in result.stdout.partition("The first loss:")[2]


def test_a_models_file_is_read_here_and_a_change_to_it_is_a_new_point(trace, runs):
    for layers in (32, 32, 16):
        Path("config.json").write_text(json.dumps(BUILT_IN_MODELS["llama-3.1-8b"] | {"num_hidden_layers": layers}))
        assert report(trace, *REAL, "--model=.")[0] == 0
    assert len(runs) == 2


def test_the_plot_has_each_point_and_rings_the_cheapest(trace):
    gpus = [{"name": name, "memory_gb": 80, "bandwidth_gb_s": 3000, "tflops": 900} for name in ("<b>&", "plain")]
    invoke(trace, *REAL, f"--vary=gpu={json.dumps(gpus)}", "--vary=pools=1,4", "--sla-ttft-ms=500", "--plot=p.svg")
    svg = ElementTree.parse("p.svg").getroot()
    circles = list(svg.iter("{http://www.w3.org/2000/svg}circle"))
    missed, met, ring, *others = circles
    assert (missed.get("fill"), met.get("fill"), len(others)) == ("transparent", met.get("stroke"), 2)
    assert (ring.get("cx"), ring.get("cy")) == (met.get("cx"), met.get("cy"))
    assert float(missed.get("cx")) < float(met.get("cx"))
    assert float(missed.get("cy")) < float(met.get("cy"))
    assert "<b>&" in "".join(svg.itertext())


def test_a_tick_below_the_least_value_stands_where_its_number_says(trace):
    invoke(trace, *REAL, "--gpu=h100", "--price=h100=3.3", "--vary=pools=1,2", "--sla-ttft-ms=500", "--plot=p.svg")
    labels = [text for text in ElementTree.parse("p.svg").iter() if text.get("text-anchor") == "middle"]
    x = {label.text: float(label.get("x")) for label in labels}
    assert (x["4"] - x["3"]) / (x["6"] - x["3"]) == pytest.approx(math.log2(4 / 3), abs=0.002)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--vary=gpu=h100,h200", "--price=h100=2"], '--price: is missing for "h200"'),
        (["--price=h100=2"], "--price: needs GPUs that are named"),
        (["--gpu=h100", "--price=h100=2,50"], "must be GPU=PRICE"),
        (["--gpu=h100", "--price=h100=2", "--price=H100=3"], "two prices"),
        (["--vary=pools=2x2"], "a split such as 1p3d"),
        (["--vary=pools=2", "--vary=num-workers=3"], "cannot be varied beside it"),
        (["--vary=gpu=h100,h200", '--extra-engine-args={"timing_model": {"type": "polynomial"}}'], "not the times"),
        (["--plot=fleet.png"], "writes SVG"),
    ],
)
def test_a_sweep_that_could_not_answer_is_refused_before_it_runs(trace, runs, arguments, words):
    result = invoke(trace, *REAL, *arguments)
    assert (result.exit_code, runs) == (2, [])
    assert words in result.stderr
