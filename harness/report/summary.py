"""The summary of a run: Dynamo's keys with Dynamo's meaning, then the counts of what Dynamo leaves out."""

from collections import Counter, defaultdict

from harness.report.distributions import STATISTICS, exact, token_gaps
from harness.report.result import Record, Result
from harness.spec.replay import Sla

Summary = dict[str, int | float | None]

REPORT_VERSION = 1
DISTRIBUTIONS = ("ttft_ms", "ttst_ms", "tpot_ms", "itl_ms", "e2e_latency_ms", "output_token_throughput_per_user")


def summarize(result: Result) -> Summary:
    """Only completed requests count, except in the counts of requests."""
    completed = [record for record in result.records if record.status == "completed"]
    early = result.stopped_early
    timed = [record for record in completed if record.request.index not in early] if early else completed
    input_tokens, output_tokens, cut_short, first_reuse, most_reuse, duration = _totals(completed)
    seconds, wall_ms = max(duration / 1000, 1e-9), max(result.wall_time_ms, 1e-9)
    most_ratio, first_ratio = (
        (n / max(input_tokens, 1) if result.has_reuse else None) for n in (most_reuse, first_reuse)
    )
    return {
        "num_requests": len(result.records),
        "completed_requests": len(completed),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "duration_ms": duration,
        "wall_time_ms": result.wall_time_ms,
        "request_throughput_rps": len(completed) / seconds,
        "input_throughput_tok_s": input_tokens / seconds,
        "output_throughput_tok_s": output_tokens / seconds,
        "total_throughput_tok_s": (input_tokens + output_tokens) / seconds,
        **_cost(result),
        **_goodput(timed, result.scenario.spec.sla, seconds),
        "processed_tokens": input_tokens + output_tokens,
        "processed_tokens_per_s": (input_tokens + output_tokens) / wall_ms * 1000,
        "processed_output_tokens_per_s": output_tokens / wall_ms * 1000,
        "prefix_cache_reused_ratio": most_ratio,
        "first_admission_prefix_cache_reused_ratio": first_ratio,
        **_latencies(timed, result.has_token_times),
        **_trajectories(result, completed),
        **_losses(result, cut_short),
        "report_version": REPORT_VERSION,
    }


def _totals(completed: list[Record]) -> tuple[int, int, int, int, int, float]:
    """In one sweep, since fetching a record from memory costs more than the sums."""
    input_tokens = output_tokens = cut_short = first_reuse = most_reuse = 0
    duration = completed[0].terminal_ms if completed else 0.0
    for record in completed:
        request, admissions = record.request, record.admissions
        input_tokens += request.input_length
        output_tokens += record.output_length
        cut_short += record.output_length < request.output_length
        if admissions:
            first_reuse += admissions[0][2]
            most_reuse += admissions[0][2] if len(admissions) == 1 else max(reused for _, _, reused in admissions)
        if record.terminal_ms > duration:
            duration = record.terminal_ms
    return input_tokens, output_tokens, cut_short, first_reuse, most_reuse, duration


def _cost(result: Result) -> Summary:
    seconds, gpus = {"prefill": 0.0}, {"prefill": 0}
    for pool in result.scenario.spec.pools:
        side = "prefill" if pool.name == "prefill" else "decode"
        seconds[side], gpus[side] = result.worker_seconds[pool.name], pool.gpus_per_worker
    return {
        **{f"{side}_worker_seconds": value for side, value in seconds.items()},
        **{f"{side}_gpus_per_worker": value for side, value in gpus.items()},
        "gpu_hours": sum(seconds[side] * gpus[side] for side in seconds) / 3600,
    }


def _meets(record: Record, sla: Sla) -> bool:
    if record.first_token_ms is None or record.last_token_ms is None:
        return sla.e2e_ms is not None and record.terminal_ms - record.arrival_ms <= sla.e2e_ms
    ttft, e2e = record.first_token_ms - record.arrival_ms, record.last_token_ms - record.arrival_ms
    gaps = record.output_length - 1
    return (
        (sla.ttft_ms is None or ttft <= sla.ttft_ms)
        and (sla.itl_ms is None or not gaps or (e2e - ttft) / gaps <= sla.itl_ms)
        and (sla.e2e_ms is None or e2e <= sla.e2e_ms)
    )


def _goodput(completed: list[Record], sla: Sla, seconds: float) -> Summary:
    if sla.ttft_ms is None and sla.itl_ms is None and sla.e2e_ms is None:
        return {}
    good = [record for record in completed if _meets(record, sla)]
    return {
        "goodput_completed_requests": len(good),
        "goodput_request_throughput_rps": len(good) / seconds,
        "goodput_output_throughput_tok_s": sum(record.output_length for record in good) / seconds,
    }


def _latencies(completed: list[Record], has_token_times: bool) -> Summary:
    ttft, ttst, tpot, e2e = [], [], [], []
    for record in completed:
        first, second, last = record.first_token_ms, record.second_token_ms, record.last_token_ms
        if first is not None and last is not None:
            ttft.append(first - record.arrival_ms)
            e2e.append(last - record.arrival_ms)
            if record.output_length > 1:
                tpot.append((last - first) / (record.output_length - 1))
            if second is not None:
                ttst.append(second - first)
    # Zeros would look like a perfect run, so what is unknown, or of a run that completed nothing, is null.
    known: dict[str, list[float]] = {}
    if completed:
        known = {"ttft_ms": exact(ttft), "tpot_ms": exact(tpot), "e2e_latency_ms": exact(e2e)}
        if has_token_times:
            known["ttst_ms"] = exact(ttst)
            known["itl_ms"], known["output_token_throughput_per_user"] = token_gaps(completed)
    summary: Summary = {
        "num_ttft_samples": len(ttft),
        "num_tpot_samples": len(tpot),
        "num_e2e_latency_samples": len(e2e),
    }
    for name in DISTRIBUTIONS:
        for position, statistic in enumerate(STATISTICS):
            summary[f"{statistic}_{name}"] = known[name][position] if name in known else None
    return summary


def _trajectories(result: Result, completed: list[Record]) -> Summary:
    """The plays of a graph. One is complete if all its requests are."""
    if not result.scenario.is_graph:
        return {}
    sizes = Counter(request.play_id for request in result.scenario.requests)
    plays: defaultdict[str | None, list[Record]] = defaultdict(list)
    for record in completed:
        plays[record.request.play_id].append(record)
    latencies = [
        max(record.terminal_ms for record in records) - min(record.arrival_ms for record in records)
        for play, records in plays.items()
        if len(records) == sizes[play]
    ]
    values = dict(zip(STATISTICS, exact(latencies), strict=True)) if latencies else {}
    return {
        "total_trajectories": len(sizes),
        "completed_trajectories": len(latencies),
        "incomplete_trajectories": len(sizes) - len(latencies),
        **{f"{name}_trajectory_e2e_latency_ms": values.get(name) for name in STATISTICS},
        "p50_trajectory_e2e_latency_ms": values.get("median"),
    }


def _losses(result: Result, cut_short: int) -> Summary:
    statuses = Counter([record.status for record in result.records])
    return {
        "rejected_requests": statuses["rejected"],
        "failed_requests": statuses["failed"],
        "canceled_requests": statuses["canceled"],
        "cut_short_requests": cut_short,
        "unfinished_requests": statuses[None],
        "unreleased_requests": len(result.scenario.requests) - len(result.records),
        "preemptions": sum(record.preemptions for record in result.records) if result.has_preemptions else None,
    }
