"""The summary of a run: Dynamo's keys with Dynamo's meaning, then the counts of what Dynamo leaves out.

A figure that has no samples, or that the target does not show, is None: a zero would pass for a measurement.
"""

from collections import Counter, defaultdict
from itertools import compress

from harness.events.replies import Latencies, latencies
from harness.report.distributions import STATISTICS, exact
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
    input_tokens, counted_tokens, cut_short, first_reuse, duration = _totals(completed)
    is_counted = not result.uncounted or result.uncounted.isdisjoint(record.request.index for record in completed)
    output_tokens = counted_tokens if is_counted else None
    all_tokens = input_tokens + counted_tokens if is_counted else None
    seconds, wall_seconds = duration / 1000, result.wall_time_ms / 1000
    # Dynamo's `prefix_cache_reused_ratio` also counts what a request reuses of its own chunks, and can exceed 1.
    reused_ratio = first_reuse / input_tokens if result.has_reuse and input_tokens else None
    return {
        "num_requests": len(result.records),
        "completed_requests": len(completed),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "committed_prefill_tokens": result.prefill_tokens,
        "duration_ms": duration,
        "wall_time_ms": result.wall_time_ms,
        "request_throughput_rps": _rate(len(completed), seconds),
        "input_throughput_tok_s": _rate(input_tokens, seconds),
        "output_throughput_tok_s": _rate(output_tokens, seconds),
        "total_throughput_tok_s": _rate(all_tokens, seconds),
        **_cost(result),
        **_goodput(timed, result.scenario.spec.sla, seconds, is_counted=is_counted),
        "processed_tokens": all_tokens,
        "processed_tokens_per_s": _rate(all_tokens, wall_seconds),
        "processed_output_tokens_per_s": _rate(output_tokens, wall_seconds),
        "prefix_cache_reused_ratio": reused_ratio,
        "first_admission_prefix_cache_reused_ratio": reused_ratio,
        **_distributions(result, timed),
        **_trajectories(result, completed),
        **_losses(result, cut_short if is_counted else None),
        "elapsed_ms": _elapsed_ms(result, duration),
        "report_version": REPORT_VERSION,
    }


def rate_over_the_run(summary: Summary, key: str) -> float | None:
    """Dynamo's rates divide by the time to the last completion, however long the run went on after it."""
    rate, duration, elapsed = summary[key], summary["duration_ms"], summary["elapsed_ms"]
    return rate * ((duration or 0.0) / elapsed) if rate and elapsed else rate


def _elapsed_ms(result: Result, duration: float) -> float:
    ends = [record.terminal_ms for record in result.records if record.status not in (None, "completed")]
    return max(duration, (result.was_cut and result.scenario.spec.max_sim_time_ms) or 0.0, *ends)


def _rate(count: int | None, seconds: float) -> float | None:
    """None also for what took no time."""
    if count == 0:
        return 0.0
    return count / seconds if count and seconds else None


def _totals(completed: list[Record]) -> tuple[int, int, int, int, float]:
    """In one sweep, since fetching a record from memory costs more than the sums."""
    input_tokens = output_tokens = cut_short = first_reuse = 0
    duration = completed[0].terminal_ms if completed else 0.0
    for record in completed:
        request, admissions = record.request, record.admissions
        input_tokens += request.input_length
        output_tokens += record.output_length
        cut_short += record.output_length < request.output_length
        if admissions:
            first_reuse += admissions[0][2]
        if record.terminal_ms > duration:
            duration = record.terminal_ms
    return input_tokens, output_tokens, cut_short, first_reuse, duration


def _cost(result: Result) -> Summary:
    seconds, gpus = {"prefill": 0.0}, {"prefill": 0}
    for pool in result.scenario.spec.pools:
        side = "prefill" if pool.name == "prefill" else "decode"
        seconds[side], gpus[side] = result.worker_seconds.get(pool.name, 0.0), pool.gpus_per_worker
    cost: Summary = {
        **{f"{side}_worker_seconds": value for side, value in seconds.items()},
        **{f"{side}_gpus_per_worker": value for side, value in gpus.items()},
        "gpu_hours": sum(seconds[side] * gpus[side] for side in seconds) / 3600,
    }
    return cost if result.worker_seconds else dict.fromkeys(cost)


def _meets(record: Record, sla: Sla) -> bool | None:
    """Of a completed request. None if the target does not show what that takes."""
    if record.output_length < record.request.output_length:
        return False
    ttft, _, e2e = _latencies(record)
    if sla.e2e_ms is not None:
        return (record.terminal_ms - record.arrival_ms if e2e is None else e2e) <= sla.e2e_ms
    if ttft is None or e2e is None:
        return None if record.output_length else False
    gaps = record.output_length - 1
    # Dynamo's arithmetic, which can differ from the time per output token in the last bit.
    return (sla.ttft_ms is None or ttft <= sla.ttft_ms) and (
        sla.itl_ms is None or gaps < 1 or (e2e - ttft) / gaps <= sla.itl_ms
    )


def _goodput(timed: list[Record], sla: Sla, seconds: float, *, is_counted: bool) -> Summary:
    if sla.ttft_ms is None and sla.itl_ms is None and sla.e2e_ms is None:
        return {}
    verdicts = [_meets(record, sla) for record in timed]
    good = [record.output_length for record in compress(timed, verdicts)]
    goodput: Summary = {
        "goodput_completed_requests": len(good),
        "goodput_request_throughput_rps": _rate(len(good), seconds),
        "goodput_output_throughput_tok_s": _rate(sum(good), seconds),
    }
    return goodput if is_counted and None not in verdicts else dict.fromkeys(goodput)


def _latencies(record: Record) -> Latencies:
    return latencies(record.arrival_ms, record.first_token_ms, record.last_token_ms, record.output_length)


def samples_of(records: list[Record]) -> list[list[float]]:
    """The times to first token, per output token, and end to end."""
    ttfts, tpots, e2es = [], [], []
    for record in records:
        ttft, tpot, e2e = _latencies(record)
        if ttft is not None:
            ttfts.append(ttft)
        if tpot is not None:
            tpots.append(tpot)
        if e2e is not None:
            e2es.append(e2e)
    return [ttfts, tpots, e2es]


def _distributions(result: Result, timed: list[Record]) -> Summary:
    ttft, tpot, e2e = samples_of(timed)
    known = {"ttft_ms": exact(ttft), "tpot_ms": exact(tpot), "e2e_latency_ms": exact(e2e)}
    if result.has_token_times:
        ttst = [r.second_token_ms - (r.first_token_ms or 0.0) for r in timed if r.second_token_ms is not None]
        known["ttst_ms"] = exact(ttst)
        known["itl_ms"], known["output_token_throughput_per_user"] = result.token_gaps.statistics()
    return {
        "num_ttft_samples": len(ttft),
        "num_tpot_samples": len(tpot),
        "num_e2e_latency_samples": len(e2e),
        **{f"{each}_{name}": known.get(name, {}).get(each) for name in DISTRIBUTIONS for each in STATISTICS},
    }


def _trajectories(result: Result, completed: list[Record]) -> Summary:
    """The plays of a graph. One is complete if all its requests are."""
    if not result.scenario.is_graph:
        return {}
    sizes = Counter(request.play_id for request in result.scenario.requests)
    plays: defaultdict[str | None, list[Record]] = defaultdict(list)
    for record in completed:
        plays[record.request.play_id].append(record)
    spans = [
        max(record.terminal_ms for record in records) - min(record.arrival_ms for record in records)
        for play, records in plays.items()
        if len(records) == sizes[play]
    ]
    values = exact(spans)
    return {
        "total_trajectories": len(sizes),
        "completed_trajectories": len(spans),
        "incomplete_trajectories": len(sizes) - len(spans),
        **{f"{name}_trajectory_e2e_latency_ms": values.get(name) for name in STATISTICS},
        "p50_trajectory_e2e_latency_ms": values.get("median"),
    }


def _losses(result: Result, cut_short: int | None) -> Summary:
    statuses = Counter([record.status for record in result.records if record.status != "completed"])
    return {
        "rejected_requests": statuses["rejected"],
        "failed_requests": statuses["failed"],
        "canceled_requests": statuses["canceled"],
        "cut_short_requests": cut_short,
        "unfinished_requests": statuses[None],
        "unreleased_requests": len(result.scenario.requests) - len(result.records),
        "preemptions": sum(record.preemptions for record in result.records) if result.has_preemptions else None,
    }
