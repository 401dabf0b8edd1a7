"""Reading a recorded run for the fit: the results of a benchmark, or an event log."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from harness.errors import InputError, Problem
from harness.events.files import parse_log
from harness.events.log import Event, EventLog, Header
from harness.rule_sets import UNRECORDED_RULES
from harness.spec.trace_formats import RECORDINGS
from harness.util.target_names import is_url
from harness.util.text import StrPath, display_name, read_text
from harness.workload.formats.base import TraceFile
from harness.workload.formats.detection import json_format, reader_of
from harness.workload.formats.measured import Load, RecordedRequest, Recording, chosen_run
from harness.workload.formats.recorded import closed_loop_size, closed_loop_waits, turn_waits, with_start_times
from harness.workload.parsing.json_rows import first_row, is_json
from harness.workload.request import Follows

Cluster = dict[str, Any]
"""A spec without a workload."""

_KINDS = f"one of these: an event log, {RECORDINGS}"
_RANK_KEY_OF = {
    "engine_type": "backend",
    "rules": "rules",
    "block_size": "block_size",
    "num_blocks": "num_gpu_blocks",
    "max_num_seqs": "max_num_seqs",
    "max_model_len": "max_model_len",
    "prefix_caching": "enable_prefix_caching",
}
_TRANSFER_KEY_OF = {
    "timing_mode": "kv_transfer_timing_mode",
    "bytes_per_token": "kv_transfer_bytes_per_token",
    "bandwidth_gb_s": "kv_transfer_bandwidth",
}


def read_runs(path: StrPath) -> list[Recording]:
    file = TraceFile(display_name(path), read_text(path))
    if not file.head:
        raise InputError(Problem("the file is empty", file.name))
    if not is_json(file):
        raise InputError(Problem(f"must begin with a JSON object. Give {_KINDS}", file.name))
    first = first_row(file)
    if "format" in first and "version" in first:
        log = parse_log(file.text.split("\n"), file.name)
        _refuse_other_clusters(log, file.name)
        return [_from_log(log, file.name)]
    if (known := json_format(first, file)) and (read := reader_of(known).runs) and (runs := read(file)):
        return runs
    raise InputError(Problem(f"not a recorded run with measured times; give {_KINDS}", file.name))


def _from_log(log: EventLog, file: str) -> Recording:
    firsts: dict[str, dict[str, Event]] = defaultdict(dict)
    last_tokens: dict[str, float] = {}
    produced = Counter[str]()
    for event in log.events:
        if "request" in event:
            firsts[event["request"]].setdefault(event["kind"], event)
            if event["kind"] == "token":
                last_tokens[event["request"]] = event["t_ms"]
                produced[event["request"]] += 1
    limit = log.header.get("max_in_flight")
    recording = Recording(file, "event log", "ms", Load(limit, paced=not limit), cluster=_cluster(log.header))
    for name, events in firsts.items():
        arrived, end = events.get("arrived"), events.get("terminal")
        status = end.get("status", "completed") if end else "unfinished"
        whole = arrived.get("requested_output_length") if arrived and status == "completed" else produced[name]
        output = end.get("output_length", whole) if end else whole
        if arrived is None or (status != "completed" and not (output and "input_length" in arrived)):
            recording.left_out[status if arrived else "without an arrival"] += 1
            continue
        if "input_length" not in arrived or output is None:
            raise InputError(Problem(f"the log does not give the lengths of request {name!r}", file))
        since = {kind: event["t_ms"] - arrived["t_ms"] for kind, event in events.items()}
        e2e = last_tokens[name] - arrived["t_ms"] if name in last_tokens else since["terminal"]
        if not 0 <= since.get("first_token", 0) <= e2e:
            raise InputError(Problem(f"the times of request {name!r} are out of order; see `harness check`", file))
        request = RecordedRequest(
            name,
            arrived["t_ms"],
            arrived["input_length"],
            output,
            e2e,
            since.get("first_token"),
            since.get("admitted"),
            events.get("admitted", {}).get("reused_input_tokens", 0),
            arrived.get("blocks"),
        )
        if status == "completed":
            recording.add(request)
        else:
            recording.add_background(request, status)
    return recording.normalized()


def _cluster(header: Header) -> Cluster | None:
    pools, transfer = header.get("pools") or {}, header.get("transfer") or {}
    if pools.keys() not in ({"agg"}, {"prefill", "decode"}):
        return None
    # An older log names no rule set. If it is a server's, the default describes that better than the older rules do.
    if not is_url(header.get("target", "")):
        pools = {name: {"rules": UNRECORDED_RULES} | pool for name, pool in pools.items()}
    sizes = {name: {"initial_workers": pool.get("workers", 1)} for name, pool in pools.items()}
    moving = {ours: transfer[key] for key, ours in _TRANSFER_KEY_OF.items() if transfer.get(key) is not None}
    roles = {
        name: {
            "dp_size": pool.get("dp_size", 1),
            "rank": {ours: pool[key] for key, ours in _RANK_KEY_OF.items() if pool.get(key) is not None} | moving,
        }
        for name, pool in pools.items()
    }
    cluster: Cluster
    if "agg" in pools:
        cluster = {"topology": {"kind": "aggregated", "workers": sizes["agg"]}, "engine": roles["agg"]}
    else:
        cluster = {"topology": {"kind": "disaggregated", **sizes}, "engine": roles}
        if transfer.get("fallback_ms"):
            cluster["topology"]["handoff_latency_ms"] = transfer["fallback_ms"]
    if header.get("placement") == "kv_router":
        cluster["adapters"] = {"placement": {"provider": "kv_router"}}
    if size := pools["agg" if "agg" in pools else "prefill"].get("block_size"):
        cluster["trace_block_size"] = size
    return cluster


def _refuse_other_clusters(log: EventLog, file: str) -> None:
    """Refuse a run whose workers changed: the fit would mistake that for a difference in speed."""
    kinds = {event["kind"] for event in log.events}
    found = {
        "faults": bool(kinds & {"fault", "worker_lost"}),
        "scaling": bool(kinds & {"worker_ready", "worker_draining"}),
        "a placement policy of your own": log.header.get("placement") == "custom",
    }
    if features := " and ".join(feature for feature, occurs in found.items() if occurs):
        raise InputError(Problem(f"this run had {features}, which the fit cannot replay; record one without", file))


# The runs of a file as one recording, and the load that each of its requests was sent under.


class Loaded(NamedTuple):
    recording: Recording
    waits: list[Follows | None]
    """For each of `recording.served`: the request whose end it waited for."""
    load: str
    """In words."""


def loaded(runs: Sequence[Recording], number: int | None, concurrency: int | None) -> Loaded:
    """Choose a run, or merge the runs that share a clock: their different loads tell the terms apart."""
    if number or len(runs) == 1 or any(run.origin_ms is None for run in runs):
        return _one(chosen_run(runs, number), concurrency)
    parts = sorted((_one(run, concurrency) for run in runs if run.requests), key=lambda p: p.recording.origin_ms or 0)
    whole = replace(runs[0], requests=[], background=[], left_out=sum((run.left_out for run in runs), Counter()))
    waits: list[Follows | None] = []
    for n, (recording, own_waits, _) in enumerate(parts, 1):
        start_ms = (recording.origin_ms or 0.0) - (parts[0].recording.origin_ms or 0.0)
        if start_ms < max((request.arrival_ms for request in whole.served), default=0.0):
            raise InputError(Problem("the runs here overlap in time; choose one with --trace-run", recording.file))
        whole.requests += _moved(recording.requests, start_ms, n)
        whole.background += _moved(recording.background, start_ms, n)
        waits += [wait and wait._replace(turn=wait.turn + len(waits)) for wait in own_waits]
    return Loaded(whole, waits, f"{len(parts)} runs, each under its own load")


def _moved(requests: Sequence[RecordedRequest], by_ms: float, run: int) -> list[RecordedRequest]:
    return [replace(request, id=f"{run}/{request.id}", arrival_ms=request.arrival_ms + by_ms) for request in requests]


def _one(recording: Recording, concurrency: int | None) -> Loaded:
    if recording.is_sample:
        message = "this lists only a sample of its requests, and the fit needs all that loaded the server"
        raise InputError(Problem(f"{message}; record a run without sampling", recording.file))
    size = concurrency or closed_loop_size(recording)
    if recording.time_unit is None:
        if not size:
            message = f"this run, sent {recording.load}, has no start times, so it needs --replay-concurrency"
            raise InputError(Problem(message, recording.file))
        recording = with_start_times(recording, size)
    elif concurrency:
        message = "is only for a recording without start times; this one shows its own load"
        raise InputError(Problem(message, "--replay-concurrency"))
    if size:
        return Loaded(recording, closed_loop_waits(recording.served), f"a closed loop of {size:,}")
    return Loaded(recording, turn_waits(recording.served), "an open loop, at the recorded times")
