"""The JSON Schema of the two report files: the summary, and one per-request row."""

from typing import Any, get_args

from harness.engine.sequence import Status
from harness.report.summary import DISTRIBUTIONS, REPORT_VERSION, STATISTICS
from harness.spec.replay import PoolName

Schema = dict[str, Any]


def _typed(types: str, keys: str) -> Schema:
    names = types.split()
    return {key: {"type": names if len(names) > 1 else names[0]} for key in keys.split()}


def _object(description: str, required: Schema, optional: Schema | None = None) -> Schema:
    return {
        "description": description,
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
    }


def _summary() -> Schema:
    counts = """num_requests completed_requests total_input_tokens num_ttft_samples num_tpot_samples
        num_e2e_latency_samples rejected_requests failed_requests canceled_requests unfinished_requests
        unreleased_requests"""
    optional_counts = """total_output_tokens prefill_gpus_per_worker decode_gpus_per_worker processed_tokens
        cut_short_requests preemptions"""
    measures = """request_throughput_rps input_throughput_tok_s output_throughput_tok_s total_throughput_tok_s
        prefill_worker_seconds decode_worker_seconds gpu_hours processed_tokens_per_s processed_output_tokens_per_s
        prefix_cache_reused_ratio first_admission_prefix_cache_reused_ratio"""
    statistics = " ".join(f"{statistic}_{name}" for name in DISTRIBUTIONS for statistic in STATISTICS)
    return _object(
        "The file of --report-json. A figure is null if it has no samples, or the target does not show it.",
        _typed("integer", counts)
        | _typed("integer null", optional_counts)
        | _typed("string", "target")
        | _typed("string null", "target_version")
        | _typed("number", "duration_ms wall_time_ms")
        | _typed("number null", measures)
        | _typed("number null", statistics)
        | {"report_version": {"const": REPORT_VERSION}},
        _typed("integer", "total_trajectories completed_trajectories incomplete_trajectories")
        | _typed("number", "elapsed_ms")
        | _typed("string null", "rules")
        | _typed("integer null", "goodput_completed_requests")
        | _typed("number null", " ".join(f"{name}_trajectory_e2e_latency_ms" for name in (*STATISTICS, "p50")))
        | _typed("number null", "goodput_request_throughput_rps goodput_output_throughput_tok_s"),
    )


def _row() -> Schema:
    pool = {"pool": {"enum": list(get_args(PoolName))}}
    routing = _object(
        "One placement.",
        pool
        | {"outcome": {"enum": ["immediate", "queued"]}}
        | _typed("number", "queue_wait_ms")
        | _typed("number null", "queue_entered_at_ms released_at_ms")
        | _typed("integer", "logical_worker_id scheduler_id dp_rank reported_overlap_tokens")
        | _typed("integer null", "selected_overlap_blocks best_available_overlap_blocks overlap_regret_blocks")
        | _typed("null", "placement_replica_id"),
    )
    admission = _object(
        "One admission.",
        pool
        | _typed("integer", "admission_ordinal pool_admission_ordinal reused_input_tokens")
        | _typed("number", "at_ms")
        | _typed("boolean", "is_readmission"),
    )
    counts = "input_length requested_output_length"
    optional_counts = """reused_input_tokens turn_index prefill_worker_idx decode_worker_idx decode_reused_input_tokens
        prefill_route_overlap_tokens decode_route_overlap_tokens transfer_tokens output_length admission_count
        readmission_count"""
    optional_times = """dispatched_at_ms first_admit_ms first_token_ms last_token_ms ttft_ms ttst_ms e2e_latency_ms
        itl_ms prefill_admit_ms source_held_ms destination_reserved_ms destination_activated_ms decode_admit_ms
        source_released_ms transfer_started_ms transfer_duration_ms"""
    return _object(
        "One line of the file of --report-jsonl.",
        _typed("string", "request_id uuid")
        | _typed("string null", "session_id terminal_reason")
        | _typed("number", "arrival_time_ms terminal_time_ms")
        | _typed("number null", optional_times)
        | _typed("integer", counts)
        | _typed("integer null", optional_counts)
        | _typed("array", "pressure_record_ordinals")
        | {
            "routing_history": {"type": "array", "items": routing},
            "admission_history": {"type": "array", "items": admission},
            "terminal_status": {"enum": list(get_args(Status))},
            "report_version": {"const": REPORT_VERSION},
        },
        _typed("object", "metadata") | _typed("string", "play_id"),
    )


def report_schema() -> Schema:
    return {
        "title": "Report",
        "oneOf": [{"$ref": "#/$defs/Summary"}, {"$ref": "#/$defs/Row"}],
        "$defs": {"Summary": _summary(), "Row": _row()},
    }
