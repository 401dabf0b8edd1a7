"""Small logs written out by hand, and ways to damage them. No engine has a part in them."""

import json
from copy import deepcopy

from harness.events.files import parse_log
from harness.events.log import FIELDS, EventLog, restricted

POOL = {
    "engine_type": "vllm",
    "workers": 1,
    "dp_size": 1,
    "block_size": 4,
    "num_blocks": 4,
    "max_num_seqs": 2,
    "max_model_len": None,
    "prefix_caching": True,
}
LINK = {"timing_mode": "destination_missing", "bytes_per_token": 10**6, "bandwidth_gb_s": 1, "fallback_ms": 0}


def restrict(log, observation):
    """The log that a target with only this observation would have written."""
    observes = {kind: [name for name in FIELDS[kind] if name in fields] for kind, fields in observation.items()}
    return EventLog(log.header | {"observes": observes}, list(restricted(log.events, observation)))


def log_of(text, pools=("agg",), pool=None, **header):
    """Each line is a time, a kind, a request or `-`, and the kind's fields in order. `agg/0` is a pool and a worker."""
    events = []
    for line in text.strip().splitlines():
        time, kind, request, *words = line.replace("/", " ").split()
        event = {"t_ms": float(time), "kind": kind} | ({} if request == "-" else {"request": request})
        values = [word if word.isalpha() else json.loads(word) for word in words]
        events.append(event | dict(zip(FIELDS[kind], values, strict=False)))
    header = {
        "format": "harness.events",
        "version": 1,
        "clock": "virtual",
        "request_count": sum(event["kind"] == "arrived" for event in events),
        "pools": {name: POOL | (pool or {}) for name in pools},
        "observes": {kind: list(fields) for kind, fields in FIELDS.items()} | {"placed": ["pool", "worker"]},
    } | header
    return parse_log(map(json.dumps, [header, *events]), "test")


def handoff_log(text, pool=None, **header):
    return log_of(text, ("prefill", "decode"), pool, **{"transfer": LINK} | header)


def _find(log, kind, request, nth):
    matches = [i for i, e in enumerate(log.events) if e["kind"] == kind and request in (None, e.get("request"))]
    return matches[nth]


def changed(log, kind, request=None, nth=0, /, **fields):
    log = deepcopy(log)
    log.events[_find(log, kind, request, nth)].update(fields)
    log.events.sort(key=lambda event: event["t_ms"])
    return log


def dropped(log, kind, request=None, nth=0):
    log = deepcopy(log)
    del log.events[_find(log, kind, request, nth)]
    return log


def doubled(log, kind, request=None, nth=0):
    log = deepcopy(log)
    position = _find(log, kind, request, nth)
    log.events.insert(position, dict(log.events[position]))
    return log


def moved(log, kind, request, *, before, nth=0):
    """The event happens just ahead of the request's first `before`, at the same instant."""
    log = deepcopy(log)
    event = log.events.pop(_find(log, kind, request, nth))
    position = _find(log, before, request, 0)
    log.events.insert(position, event | {"t_ms": log.events[position]["t_ms"]})
    return log


def with_header(log, **entries):
    return EventLog(log.header | entries, log.events)


def with_pools(log, **settings):
    return with_header(log, pools={name: pool | settings for name, pool in log.header["pools"].items()})


def retimed(log, time_of, clock="virtual"):
    return EventLog(log.header | {"clock": clock}, [event | {"t_ms": time_of(event)} for event in log.events])


# b hits a block that a computes in the same pass, is preempted, and comes back. c is too large.
AGG = log_of(
    """
    0  arrived a 8 2 [1,2]
    0  placed a agg/0
    0  arrived b 8 2 [1,3]
    0  placed b agg/0
    0  admitted a agg/0 0
    0  admitted b agg/0 4
    12 kv_stored a agg/0 0 [1,2]
    12 kv_stored b agg/0 1 [3]
    12 first_token a agg/0
    12 token a agg/0 0
    12 first_token b agg/0
    12 token b agg/0 0
    12 preempted b agg/0
    14 token a agg/0 1
    14 terminal a completed 2
    14 admitted b agg/0 8
    16 token b agg/0 1
    16 terminal b completed 2
    20 arrived c 40 1 [11,12,13,14,15,16,17,18,19,20]
    20 placed c agg/0
    20 terminal c rejected 0
    30 arrived d 8 1 [4,5]
    30 placed d agg/0
    30 admitted d agg/0 0
    42 kv_removed - agg/0 [2]
    42 kv_stored d agg/0 0 [4,5]
    42 first_token d agg/0
    42 token d agg/0 0
    42 terminal d completed 1
    42 worker_final - agg/0 0 []
    """,
    max_in_flight=2,
)

# b finds a's first block on both workers. c is canceled in mid-transfer.
SOURCE_FIRST = handoff_log(
    """
    0   arrived a 8 2 [1,2]
    0   placed a prefill/0
    0   admitted a prefill/0 0
    10  kv_stored a prefill/0 0 [1,2]
    10  source_held a prefill/0 1
    10  placed a decode/0
    10  destination_accepted a decode/0
    10  destination_reserved a decode/0 8
    10  transfer_started a 8 8
    18  transfer_completed a
    18  destination_activated a decode/0
    18  kv_stored a decode/0 0 [1,2]
    18  source_released a prefill/0
    18  handoff_completed a success
    18  admitted a decode/0 0
    20  first_token a decode/0
    20  token a decode/0 0
    22  token a decode/0 1
    22  terminal a completed 2
    100 arrived b 6 0 [1]
    100 placed b prefill/0
    100 admitted b prefill/0 4
    110 source_held b prefill/0 0
    110 placed b decode/0
    110 destination_accepted b decode/0
    110 destination_reserved b decode/0 4
    110 transfer_started b 4 4
    114 transfer_completed b
    114 destination_activated b decode/0
    114 admitted b decode/0 0
    114 terminal b completed 0
    114 source_released b prefill/0
    114 handoff_completed b success
    200 arrived c 3 1 []
    200 placed c prefill/0
    200 admitted c prefill/0 0
    210 source_held c prefill/0 1
    210 placed c decode/0
    210 destination_accepted c decode/0
    210 destination_reserved c decode/0 4
    210 transfer_started c 4 4
    212 terminal c canceled 0
    212 source_canceled c prefill/0
    212 destination_canceled c decode/0
    212 handoff_completed c canceled
    212 worker_final - prefill/0 0 []
    212 worker_final - decode/0 0 []
    """
)

# Two chunks, and a source that stores its last block only on release, after the request has ended.
DESTINATION_FIRST = handoff_log(
    """
    0  arrived a 8 1 [1,2]
    0  placed a decode/0
    0  destination_accepted a decode/0
    0  destination_reserved a decode/0 8
    0  placed a prefill/0
    0  admitted a prefill/0 0
    10 kv_stored a prefill/0 0 [1]
    10 admitted a prefill/0 4
    22 source_held a prefill/0 1
    22 transfer_started a 8 8
    30 transfer_completed a
    30 destination_activated a decode/0
    30 kv_stored a decode/0 0 [1,2]
    30 admitted a decode/0 0
    32 first_token a decode/0
    32 token a decode/0 0
    32 terminal a completed 1
    34 source_released a prefill/0
    34 kv_stored a prefill/0 1 [2]
    34 handoff_completed a success
    34 worker_final - prefill/0 0 []
    34 worker_final - decode/0 0 []
    """,
    {"engine_type": "sglang"},
)

# Caching is off, yet blocks are advertised and a later chunk reports reuse. b runs between a's chunks, in its one slot.
SGLANG_WITHOUT_CACHE = log_of(
    """
    0  arrived a 8 1 [1,2]
    0  placed a agg/0
    0  admitted a agg/0 0
    5  arrived b 2 1 []
    5  placed b agg/0
    10 kv_stored a agg/0 0 [1]
    10 admitted b agg/0 0
    22 first_token b agg/0
    22 token b agg/0 0
    22 terminal b completed 1
    22 admitted a agg/0 4
    34 kv_stored a agg/0 1 [2]
    34 kv_removed - agg/0 [1,2]
    34 first_token a agg/0
    34 token a agg/0 0
    34 terminal a completed 1
    34 worker_final - agg/0 0 []
    """,
    pool={"engine_type": "sglang", "prefix_caching": False, "max_num_seqs": 1},
)

# After a retraction the request reuses its own output: more than its prompt.
SGLANG_RETRACTION = log_of(
    """
    0  arrived a 3 2 []
    0  placed a agg/0
    0  admitted a agg/0 0
    12 kv_stored a agg/0 0 [7]
    12 first_token a agg/0
    12 token a agg/0 0
    12 preempted a agg/0
    20 admitted a agg/0 4
    22 token a agg/0 1
    22 terminal a completed 2
    22 worker_final - agg/0 0 []
    """,
    pool={"engine_type": "sglang", "num_blocks": 1},
)

# The limit falls inside the pass in which b hits a's block, so that the store is never seen.
CUT = log_of(
    """
    0 arrived a 8 2 [1,2]
    0 placed a agg/0
    0 arrived b 8 2 [1,3]
    0 placed b agg/0
    0 admitted a agg/0 0
    0 admitted b agg/0 4
    5 time_limit - 0
    """,
    max_sim_time_ms=5,
    request_count=3,
)

SCALED = log_of(
    """
    0 arrived a 2 1 []
    0 placed a agg/0 0 0
    0 admitted a agg/0 0
    1 worker_starting - agg/1
    1 worker_starting - agg/2
    2 startup_canceled - agg/2
    3 first_token a agg/0
    3 token a agg/0 0
    3 terminal a completed 1
    5 worker_ready - agg/1
    5 arrived b 2 1 []
    5 placed b agg/1 0 0
    5 admitted b agg/1 0
    5 worker_draining - agg/1
    8 first_token b agg/1
    8 token b agg/1 0
    8 terminal b completed 1
    8 worker_removed - agg/1 0 []
    8 worker_final - agg/0 0 []
    """
)

ASKED = [
    {"request": "a", "input_length": 8, "output_length": 2, "arrival_ms": 0},
    {"request": "b", "input_length": 8, "output_length": 2, "arrival_ms": 0, "prefix_of": "a", "prefix_length": 4},
    {"request": "c", "input_length": 40, "output_length": 1, "arrival_ms": 20},
    {"request": "d", "input_length": 8, "output_length": 1, "arrival_ms": 30},
]


def specified(log, requests=ASKED, **entries):
    return with_header(log, specified={"requests": requests, "scaling": False} | entries)


SOUND = {
    "specified": specified(AGG),
    "scaled": SCALED,
    "aggregated": AGG,
    "source first": SOURCE_FIRST,
    "destination first": DESTINATION_FIRST,
    "sglang without cache": SGLANG_WITHOUT_CACHE,
    "sglang retraction": SGLANG_RETRACTION,
    "cut": CUT,
    "real clock": retimed(SOURCE_FIRST, lambda event: event["t_ms"] * 1.5, "real"),
}
