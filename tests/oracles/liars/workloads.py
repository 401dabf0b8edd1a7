"""The specs that honest and lying systems are given. In each, requests overlap."""

BLOCK = 16


def request(name, prompt, output, *, at=0, after=None, delay=0):
    """Each letter of `prompt` is half a block, so prompts share what their first letters share."""
    row = {
        "id": name,
        "arrival_time_ms": at,
        "input_tokens": len(prompt) * BLOCK // 2,
        "output_tokens": output,
        "hash_ids": [ord(letter) for letter in prompt],
    }
    return row | {"follows": {"request_id": after, "delay_ms": delay}} if after else row


def spec(requests, *, workers=1, disaggregated=False, prefill_ms=4, decode_ms=6, engine=None, **keys):
    pool = {"initial_workers": workers}
    timing = {"type": "fixed", "prefill_ms": prefill_ms, "decode_ms": decode_ms}
    return {
        "version": 1,
        "topology": {"kind": "disaggregated", "prefill": pool, "decode": pool, "handoff_latency_ms": 5}
        if disaggregated
        else {"kind": "aggregated", "workers": pool},
        "engine": {"rank": {"block_size": BLOCK, "num_gpu_blocks": 1024, "timing_model": timing} | (engine or {})},
        "trace_block_size": BLOCK // 2,
        "requests": requests,
    } | keys


def strangers(count, *, halves=6, output=16, apart_ms=0):
    """Requests that share nothing."""
    return [request(f"r{n}", chr(ord("a") + n) * halves, output, at=n * apart_ms) for n in range(count)]


def in_a_graph(row, *waits_for):
    return row | {"play_id": "play", "dependencies": [{"request_id": name} for name in waits_for]}


# A later turn is sent only once its prefix is cached, so its hit is certain on however busy a host. One long reply
# overlaps all the others. No two outputs are of one length, so a lie can pick its victim by that.
CHAT = [
    request("long", "zzzzzzzzz", 32),
    request("racer", "ppppppppaaa", 12),
    request("rival", "ppppppppbbb", 13),
    request("ask", "qqqqqqqqqqc", 4),
    request("whole", "rrrrrrrrrrrr", 5),
    request("ask-more", "qqqqqqqqqdddd", 6, after="ask"),
    request("whole-again", "rrrrrrrrrrrr", 7, after="whole"),
    request("racer-more", "ppppppppaaaeee", 8, after="racer"),
    request("stranger", "sssssssssss", 3, after="ask-more"),
]

# `flood` needs every block of the cache, so nothing from before it is left.
EVICTION = [
    in_a_graph(request("a", "aaaaaaaaa", 8)),
    in_a_graph(request("b", "bbbbbbbbb", 7)),
    in_a_graph(request("flood", "f" * 23, 4), "a", "b"),
    in_a_graph(request("a-again", "aaaaaaaaa", 6), "flood"),
    in_a_graph(request("b-again", "bbbbbbbbb", 5), "flood"),
]

TURNS = [
    *strangers(3, output=30),
    request("ask", "qqqqqq", 4),
    request("ask-more", "qqqqqqrr", 5, after="ask", delay=500),
    request("long", "zzzzzz", 120),
]

# In turn on two workers, `far` gets the worker that has not seen its prefix.
APART = [
    request("first", "ppppppppa", 4),
    request("long-1", "yyyyyy", 100, at=100),
    request("long-0", "zzzzzz", 100, at=200),
    request("far", "ppppppppb", 6, at=300),
    request("near", "ppppppppc", 5, at=400),
]

CAPTURE = {"tokens": True, "blocks": True}

WORKLOADS = {
    "chat": spec(CHAT),
    "chat-captured": spec(CHAT, capture=CAPTURE),
    "chat-uncached": spec(CHAT, engine={"enable_prefix_caching": False}),
    "chat-serial": spec(CHAT, engine={"max_num_seqs": 1}),
    "chat-two-slots": spec(CHAT, engine={"max_num_seqs": 2}),
    "chat-three-workers": spec(CHAT, workers=3),
    "chat-disaggregated": spec(CHAT, disaggregated=True),
    "chat-time-limit": spec(CHAT, max_sim_time_ms=60_000),
    "cold": spec(strangers(4)),
    "cold-disaggregated": spec(strangers(4, halves=25), disaggregated=True),
    "too-long": spec([*strangers(3), request("over", "z" * 17, 4)], engine={"max_model_len": 128}),
    "eviction": spec(EVICTION, engine={"num_gpu_blocks": 12}),
    "tight-memory": spec(strangers(6, halves=7, output=8), engine={"num_gpu_blocks": 12}, capture=CAPTURE),
    "closed-loop": spec(strangers(9), max_in_flight=3),
    "spaced": spec(strangers(8, output=100, apart_ms=300)),
    "turns": spec(TURNS),
    "apart": spec(APART, workers=2),
    # A worker for each request: they overlap, but no race for a batch moves their times.
    "timed": spec(strangers(20, output=2, apart_ms=10), workers=20, prefill_ms=200, decode_ms=100),
    "timed-stream": spec(strangers(6, output=5, apart_ms=20), workers=6, prefill_ms=200, decode_ms=150),
}
