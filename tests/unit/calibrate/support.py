import json
import random
from importlib.util import find_spec

import pytest

needs_scipy = pytest.mark.skipif(not find_spec("scipy"), reason="needs the extra `calibrate`")

LINEAR = {"type": "linear", "pass_ms": 8, "prefill_token_ms": 0.05, "decode_request_ms": 0.3, "context_token_ms": 8e-4}
TRUE = {"pass_ms": 1, "prefill_token_ms": 0, "decode_request_ms": 0.3, "context_token_ms": 8e-4}
TRUE |= {"attention_pair_ms": 3e-6, "weights_ms": 7, "token_ms": 0.05}
ROOFLINE = {"type": "roofline", **TRUE}
ENGINE = {"block_size": 16, "max_num_seqs": 8}


def varied(count=40, gap_ms=150, seed=1, rank=None, **spec):
    """Bursts and lulls of long and short requests, so that every term shows."""
    dice, now, requests = random.Random(seed), 0.0, []
    for n in range(count):
        lengths = {"input_tokens": dice.choice((30, 200, 2500)) + n, "output_tokens": dice.randint(5, 40)}
        requests.append({"id": f"r{n}", "arrival_time_ms": now, **lengths})
        now += dice.expovariate(1 / gap_ms)
    return {
        "topology": {"kind": "aggregated", "workers": {"initial_workers": 1}},
        "engine": {"rank": {**ENGINE, "timing_model": ROOFLINE, **(rank or {})}},
        "requests": requests,
        **spec,
    }


def as_statistics(rows):
    times = {
        "queued": "arrival_time",
        "scheduled": "first_admit",
        "first_token": "first_token",
        "last_token": "last_token",
    }
    return [
        {"request_id": row["request_id"], "input_toks": row["input_length"], "output_toks": row["output_length"]}
        | {f"{theirs}_ts": 500 + row[f"{ours}_ms"] / 1000 for theirs, ours in times.items()}
        for row in rows
    ]


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
