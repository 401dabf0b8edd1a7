"""Small specs, written the short way.

Unless a test says otherwise: Dynamo's rules, blocks of 4 tokens, 16 blocks, any prefill lasts 10 ms and any decode step
2 ms, and a transfer 1 ms a token. A row is (arrival, prompt, output) or (arrival, prompt, output, hash ids), and is
named r0, r1...
"""

import harness

FLAT = {"type": "fixed", "prefill_ms": 10, "decode_ms": 2}
POLYNOMIAL = {"type": "polynomial"}
DYNAMO, DYNAMO_1_6 = "dynamo-1.5", "dynamo-1.6"
RANK = {"rules": DYNAMO, "block_size": 4, "num_gpu_blocks": 16, "timing_model": FLAT}
LINK = {"kv_transfer_bytes_per_token": 1_000_000, "kv_transfer_bandwidth": 1}


def _workload(rows):
    keys = ("arrival_time_ms", "input_tokens", "output_tokens", "hash_ids")
    requests = [{"id": f"r{number}", **dict(zip(keys, row, strict=False))} for number, row in enumerate(rows)]
    return {"trace_block_size": 4, "requests": requests}


def aggregated(rows, *, workers=1, dp_size=1, **rank):
    topology = {"kind": "aggregated", "workers": {"initial_workers": workers}}
    return {"topology": topology, "engine": {"dp_size": dp_size, "rank": RANK | rank}, **_workload(rows)}


def disaggregated(rows, *, workers=(1, 1), prefill=None, decode=None, **both):
    pools = {name: {"initial_workers": count} for name, count in zip(("prefill", "decode"), workers, strict=True)}
    engine = {
        "prefill": {"rank": RANK | LINK | both | (prefill or {})},
        "decode": {"rank": RANK | both | (decode or {})},
    }
    return {"topology": {"kind": "disaggregated", **pools}, "engine": engine, **_workload(rows)}


def column(spec, key):
    """One key of every row, in the order of the spec's requests."""
    by_id = {row["request_id"]: row[key] for row in harness.replay(spec).rows()}
    return [by_id[request["id"]] for request in spec["requests"]]


def token_times(spec):
    events = harness.replay(spec | {"capture": {"tokens": True}}).log.events
    return [
        [event["t_ms"] for event in events if event["kind"] == "token" and event["request"] == request["id"]]
        for request in spec["requests"]
    ]
