"""The JSON Schema of the two report files: the summary, and one per-request row."""

from typing import Any

from harness.report.distributions import STATISTICS
from harness.report.row_types import row_definitions
from harness.report.summary import DISTRIBUTIONS, REPORT_VERSION

Schema = dict[str, Any]


def _typed(types: str, keys: str) -> Schema:
    names = types.split()
    return {key: {"type": names if len(names) > 1 else names[0]} for key in keys.split()}


def _object(description: str, required: Schema, optional: Schema) -> Schema:
    return {
        "description": description,
        "type": "object",
        "properties": required | optional,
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
        | _typed("string null", "rules kv_eviction_policy")
        | _typed("integer null", "committed_prefill_tokens goodput_completed_requests")
        | _typed("number null", " ".join(f"{name}_trajectory_e2e_latency_ms" for name in (*STATISTICS, "p50")))
        | _typed("number null", "goodput_request_throughput_rps goodput_output_throughput_tok_s"),
    )


def report_schema() -> Schema:
    return {
        "title": "Report",
        "oneOf": [{"$ref": "#/$defs/Summary"}, {"$ref": "#/$defs/Row"}],
        "$defs": {"Summary": _summary()} | row_definitions(),
    }
