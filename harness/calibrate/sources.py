"""Telling one kind of recording from another, and reading an event log as one."""

from collections import defaultdict
from typing import Any

from harness.errors import InputError, Problem
from harness.events.files import parse_log
from harness.events.log import Event, EventLog, Header
from harness.text import StrPath, display_name, read_text
from harness.workload import aiperf, vllm_bench, vllm_stats
from harness.workload.json_rows import first_row, is_json
from harness.workload.measured import Measured, Recording
from harness.workload.trace_file import TraceFile

Cluster = dict[str, Any]
"""A spec without a workload."""

_KINDS = (
    "an event log, AIPerf's profile_export.jsonl, the result of `vllm bench serve --save-detailed`, "
    "or vLLM's statistics for each request"
)
_RANK_KEY_OF = {
    "engine_type": "backend",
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


def read_recording(path: StrPath) -> tuple[Recording, Cluster | None, list[str]]:
    """The requests, the cluster if the file describes it, and what the file shows that a replay of it will lack."""
    file = TraceFile(display_name(path), read_text(path))
    if not file.head:
        raise InputError(Problem("the file is empty", file.name))
    if not is_json(file):
        raise InputError(Problem(f"must begin with a JSON object. Give {_KINDS}", file.name))
    first = first_row(file)
    if "format" in first and "version" in first:
        log = parse_log(file.text.split("\n"), file.name)
        return _from_log(log, file.name), _cluster(log.header), _not_replayed(log)
    for reader in (vllm_stats, aiperf, vllm_bench):
        if reader.recognises(first):
            return reader.read(file), None, []
    raise InputError(Problem(f"not a recorded run with measured times; give {_KINDS}", file.name))


def _from_log(log: EventLog, file: str) -> Recording:
    firsts: dict[str, dict[str, Event]] = defaultdict(dict)
    last_tokens: dict[str, float] = {}
    for event in log.events:
        if "request" in event:
            firsts[event["request"]].setdefault(event["kind"], event)
            if event["kind"] == "token":
                last_tokens[event["request"]] = event["t_ms"]
    recording = Recording(file, "event log")
    for name, events in firsts.items():
        arrived, end = events.get("arrived"), events.get("terminal")
        status = end.get("status", "completed") if end else "unfinished"
        if arrived is None or end is None or status != "completed":
            recording.left_out[status if arrived else "without an arrival"] += 1
            continue
        output = end.get("output_length", arrived.get("requested_output_length"))
        if "input_length" not in arrived or output is None:
            raise InputError(Problem(f"the log does not give the lengths of request {name!r}", file))
        since = {kind: event["t_ms"] - arrived["t_ms"] for kind, event in events.items()}
        e2e = last_tokens.get(name, end["t_ms"]) - arrived["t_ms"]
        if not 0 <= since.get("first_token", 0) <= e2e:
            raise InputError(Problem(f"the times of request {name!r} are out of order; see `harness check`", file))
        recording.add(
            Measured(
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
        )
    return recording.settled()


def _cluster(header: Header) -> Cluster | None:
    pools, transfer = header.get("pools") or {}, header.get("transfer") or {}
    if pools.keys() not in ({"agg"}, {"prefill", "decode"}):
        return None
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


def _not_replayed(log: EventLog) -> list[str]:
    kinds = {event["kind"] for event in log.events}
    found = {
        "faults": bool(kinds & {"fault", "worker_lost"}),
        "scaling": bool(kinds & {"worker_ready", "worker_draining"}),
        "a placement policy of your own": log.header.get("placement") == "custom",
    }
    return [feature for feature, occurs in found.items() if occurs]
