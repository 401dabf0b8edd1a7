"""Dynamo's real planner, driving our replay, against the built-in `dynamo_planner`.

    python benchmarks/parity_planner.py [--workloads N] [--first-seed N]

Run it with an interpreter that has both the harness and the planner (docs/routing.md). The lifecycle operations and
every row must be equal. The exit status is 1 if anything differs; the seeds are then on standard error.
"""

import json
import logging
import sys
from collections import Counter
from functools import partial
from random import Random
from typing import Any

from dynamo._core import MockEngineArgs
from dynamo.replay.planner import planner_replay_adapter
from seeded import parser_for, tabulate

import harness
from tests.builders import DYNAMO

Json = dict[str, Any]
POOLS = {"agg": {"extra": "aggregated"}, "disagg": {"prefill": "prefill", "decode": "decode"}}


def workload(dice: Random) -> Json:
    """Bursts and lulls, over a few minutes."""
    requests, now = [], 0.0
    for _ in range(dice.randint(3, 6)):
        rate = dice.choice((0.2, 2, 10, 40))
        for _ in range(min(round(rate * 25), 300)):
            lengths = {"input_tokens": dice.randint(50, 3000), "output_tokens": dice.randint(1, 400)}
            requests.append({"id": f"r{len(requests)}", "arrival_time_ms": now, **lengths})
            now += dice.expovariate(rate) * 1000
    return {"topology": {"kind": "aggregated", "workers": {"initial_workers": 1}}, "requests": requests}


def settings(dice: Random, mode: str, target: str) -> tuple[Json, Json]:
    """The flags of the cluster, and the planner's configuration."""
    flags: Json = {}
    for pool, worker_type in POOLS[mode].items():
        flags["num_workers" if mode == "agg" else f"num_{pool}_workers"] = dice.randint(1, 4)
        flags[f"{pool}_engine_args"] = {
            "worker_type": worker_type,
            "num_gpu_blocks": dice.choice((128, 512, 2048)),
            "max_model_len": dice.choice((4096, 4096, 32768, None)),
            "max_num_batched_tokens": dice.choice((1024, 8192)),
            "startup_time": dice.choice((None, 2.0, 12.0)),
            "aic_tp_size": dice.choice((1, 1, 2)),
            "dp_size": dice.choice((1, 1, 2)) if mode == "agg" else 1,
        }
    config: Json = {"mode": mode, "optimization_target": target, "min_endpoint": dice.choice((1, 1, 2))}
    config |= {
        "max_gpu_budget": dice.choice((8, 8, 9, 16, -1)),
        "load_adjustment_interval_seconds": dice.choice((5, 2)),
    }
    if target == "load":
        config |= {"decode_scale_up_kv_rate": dice.choice((30, 80)), "decode_scale_down_kv_rate": dice.choice((0, 20))}
        config |= {"prefill_scale_up_queue_tokens": 2000, "prefill_scale_down_queue_tokens": dice.choice((0, 500))}
    return flags, config


def compare(mode: str, target: str, seed: int) -> Counter[str]:
    dice = Random(f"{seed} {mode} {target}")
    spec, (flags, config) = workload(dice), settings(dice, mode, target)
    engines = [
        MockEngineArgs.from_json(json.dumps(flags[name])) if name in flags else None
        for name in ("extra_engine_args", "prefill_engine_args", "decode_engine_args")
    ]
    text = json.dumps(config | {"report_interval_hours": None})
    with planner_replay_adapter(*engines, text, capture_details=False) as planner:
        real = harness.replay(spec, scaling_policy=planner, **flags, rules=DYNAMO)
        ticks = planner.finalize(real.lifecycle_operations).total_ticks
    built_in = harness.replay(spec, planner_config=config, **flags, rules=DYNAMO)
    assert real.lifecycle_operations == built_in.lifecycle_operations, "the operations differ"
    assert list(real.rows()) == list(built_in.rows()), "the rows differ"
    return Counter(equal=1, ticks=ticks, operations=len(real.lifecycle_operations))


def main() -> int:
    options = parser_for(__doc__, 10, target_python=False).parse_args()
    logging.disable(logging.WARNING)
    targets = ("throughput", "latency", "load")
    cells = {f"{mode} {target}": partial(compare, mode, target) for mode in POOLS for target in targets}
    return tabulate(cells, ("equal", "ticks", "operations"), options)


if __name__ == "__main__":
    sys.exit(main())
