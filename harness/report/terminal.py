"""The summary of a run, for a person at a terminal."""

from collections.abc import Iterator
from textwrap import fill

from harness.report.result import Result
from harness.report.summary import Summary, rate_over_the_run
from harness.spec.engine import RooflineTiming, TableTiming
from harness.spec.replay import PoolSpec
from harness.spec.sizing import default_deployment
from harness.util.formatting import counted, printable
from harness.workload.request import Scenario

# Saying when one of the quirks of Dynamo's model, which we reproduce, has shaped a result.


def notes(result: Result, summary: Summary) -> Iterator[str]:
    pools = result.scenario.spec.pools
    if summary["completed_requests"] and (last_ms := summary["duration_ms"] or 0.0) != summary["elapsed_ms"]:
        yield (
            f"These rates are over the whole run, elapsed_ms. Dynamo's duration_ms ends at the last completion, "
            f"at {last_ms / 1000:,.3f} s, so its throughput keys are higher."
        )
    serving = pools[-1]
    rules = serving.rank.rule_set
    timing = serving.rank.timing
    pays = serving.name != "decode" and (rules.charges_recomputation or timing.type == "linear")
    if summary["preemptions"] and not (pays or rules.polls or isinstance(timing, RooflineTiming | TableTiming)):
        free = "anything on a decode worker" if serving.name == "decode" else "generated tokens"
        yield f"The model charges no time for recomputing {free}, so preemption looks cheaper than it is."
    if summary["preemptions"] and rules.fifo_preemption_skips and serving.rank.preemption_mode == "fifo":
        yield "In fifo mode the model makes one more running request miss a pass for each preemption."
    if early := len(result.stopped_early):
        yield f"The target ended {early:,} of the replies early, so the latencies and the goodput leave them out."
    if (summary["cut_short_requests"] or 0) > early:
        yield "Requests that were cut short count as completed, with the tokens that they got. They meet no SLA."
    if summary["unreleased_requests"] and (lost := _losses_that_stop_others(result)):
        yield (
            f"{lost}, so {summary['unreleased_requests']:,} never ran"
            f"{' (or lay beyond the time limit)' * result.was_cut}. "
            "As in Dynamo, num_requests leaves them out; unreleased_requests counts them."
        )
    rounded_up = sum(
        (record.handoff.transfer_tokens or 0) > record.request.input_length
        for record in result.records
        if record.handoff
    )
    if rounded_up:
        yield (
            f"destination_missing charges whole blocks, so {rounded_up:,} of the transfers took longer than under "
            "full_prompt."
        )


def _losses_that_stop_others(result: Result) -> str | None:
    if result.scenario.is_graph:
        lost = any(record.status not in (None, "completed") for record in result.records)
        return "A request that does not complete ends its play" if lost else None
    followed = {request.follows.turn for request in result.scenario.requests if request.follows}
    if any(record.status in ("failed", "canceled") and record.request.index in followed for record in result.records):
        return "A turn that fails ends its session"
    return None


_LOSSES = {
    "rejected_requests": "rejected",
    "failed_requests": "failed",
    "canceled_requests": "canceled",
    "unfinished_requests": "unfinished",
    "unreleased_requests": "never sent",
}
_LATENCIES = {
    "time to first token": "ttft_ms",
    "time per output token": "tpot_ms",
    "inter-token gap": "itl_ms",
    "end to end": "e2e_latency_ms",
    "whole play": "trajectory_e2e_latency_ms",
}
_COLUMNS = ("mean", "median", "p90", "p99", "max")
_EXAMPLES = 5


def render(result: Result, summary: Summary) -> str:
    sections = [
        [f"{label:<12}{text}" for label, text in _overview(result, summary)],
        list(_latency_table(summary)),
        list(_losses(result)),
        [fill(f"Note: {note}", 110, subsequent_indent="  ") for note in notes(result, summary)],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _pool(pool: PoolSpec) -> str:
    rank = pool.rank
    workers = counted(pool.workers.initial_workers, f"{rank.backend} {_worker(pool.name)}")
    ranks = f"{pool.role.dp_size} ranks of " if pool.role.dp_size > 1 else ""
    return f"{workers} ({ranks}{counted(rank.num_gpu_blocks, 'block')} of {counted(rank.block_tokens, 'token')})"


def how_timed(scenario: Scenario) -> str:
    return " and ".join(dict.fromkeys(map(_timing, scenario.spec.pools)))


def _timing(pool: PoolSpec) -> str:
    timing, advice = pool.rank.timing, "; name yours with --model and --gpu"
    if pool.rank.timing_model is None:
        return "Dynamo's polynomial, for no particular hardware" + advice
    if isinstance(timing, TableTiming):
        return f"table of {timing.source}" if timing.source else "table"
    if not isinstance(timing, RooflineTiming):
        return timing.type + "; the model and the GPU set no times" * bool(pool.role.model)
    if pool.role.model is None and timing == default_deployment(pool).roofline():
        return f"roofline of {timing.source}, the default" + advice
    return f"roofline of {timing.source}" if timing.source else "roofline"


def _worker(pool: str) -> str:
    return "worker" if pool == "agg" else f"{pool} worker"


def _placement(result: Result) -> str:
    if result.custom_placement:
        return "a custom policy"
    return "round robin" if result.scenario.spec.adapters.placement.provider == "round_robin" else "KV router"


def how_read(scenario: Scenario) -> str:
    """How the input was read, as the same rows can mean different prompts."""
    parts = [scenario.origin] if scenario.origin else []
    turns = [request.follows for request in scenario.requests if request.follows]
    if scenario.is_graph:
        parts.append("a graph of dependent requests")
    elif turns:
        sessions, extending = len(scenario.requests) - len(turns), sum(turn.extends_prompt for turn in turns)
        parts.append(f"{len(scenario.requests):,} turns in {counted(sessions, 'session')}")
        if not extending:
            parts.append("each turn gives its whole prompt")
        else:
            which = "each later turn adds" if extending == len(turns) else f"{extending:,} of them add"
            parts.append(f"{which} to the prompt and output before")
    return "; ".join(parts)


def _overview(result: Result, summary: Summary) -> Iterator[tuple[str, str]]:
    yield "Target", printable(f"{summary['target']}, version {summary['target_version'] or 'not reported'}")
    # The spec did not set a server up, so its cluster says nothing of what ran.
    if result.worker_seconds:
        yield "Cluster", " and ".join(map(_pool, result.scenario.spec.pools))
        yield "Rule set", result.scenario.spec.pools[0].rank.rule_set.name
        yield "Timing", printable(how_timed(result.scenario))
        source = result.scenario.spec.pools[0]
        size, bandwidth = source.rank.transfer_bytes_per_token, source.rank.kv_transfer_bandwidth
        if source.name == "prefill" and size and bandwidth:
            yield "Transfers", f"{size:,} bytes a token, at {bandwidth:,g} GB/s"
        yield "Placement", _placement(result)
    for name, (most, last) in result.fleet.items() if result.worker_seconds else ():
        paid = f"{result.worker_seconds[name]:,.3f} worker-seconds"
        yield "Scaling", f"up to {counted(most, _worker(name))}, {last:,} at the end; {paid}"
    if workload := how_read(result.scenario):
        yield "Workload", workload
    completed = f"{summary['completed_requests']:,} of {len(result.scenario.requests):,} completed"
    if summary["cut_short_requests"] is not None:
        completed += f" ({summary['cut_short_requests']:,} cut short)"
    always = ("rejected", "failed")
    losses = [f"{summary[key]:,} {word}" for key, word in _LOSSES.items() if summary[key] or word in always]
    yield "Requests", ", ".join([completed, *losses])
    if result.was_cut and (limit_ms := result.scenario.spec.max_sim_time_ms) is not None:
        yield "Time limit", f"stopped the run at {limit_ms / 1000:,.10g} s"
    if "total_trajectories" in summary:
        yield "Plays", f"{summary['completed_trajectories']:,} of {summary['total_trajectories']:,} completed"
    if not summary["completed_requests"]:
        return
    yield "Tokens", f"{summary['total_input_tokens']:,} in, {_shown(summary['total_output_tokens'], '{:,} out', 'out')}"
    cost = "" if summary["gpu_hours"] is None else f", {summary['gpu_hours']:,.4g} GPU hours"
    yield "Duration", f"{(summary['elapsed_ms'] or 0) / 1000:,.3f} s{cost}"
    yield "Throughput", ", ".join(_rates(summary, "")) or "unknown, as the run took no time"
    if "goodput_completed_requests" in summary:
        good = summary["goodput_completed_requests"]
        met = _shown(good, f"{{:,}} of {len(result.scenario.requests):,} met the SLA", "what the SLA needs")
        yield "Goodput", "; ".join(filter(None, (", ".join(_rates(summary, "goodput_")), met)))
    share = summary["first_admission_prefix_cache_reused_ratio"]
    reused = _shown(share, "{:.1%} of prompt tokens reused at first admission", "reuse")
    preemptions = _shown(summary["preemptions"], "preemptions: {:,}", "preemptions")
    yield "Cache", f"{reused if summary['total_input_tokens'] else 'no prompt tokens'}; {preemptions}"


def _shown(value: float | None, template: str, name: str) -> str:
    return f"{name}: not shown by this target" if value is None else template.format(value)


def _rates(summary: Summary, prefix: str) -> list[str]:
    texts = {"request_throughput_rps": "{:,.2f} requests/s", "output_throughput_tok_s": "{:,.1f} output tokens/s"}
    rates = {text: rate_over_the_run(summary, prefix + key) for key, text in texts.items()}
    return [text.format(rate) for text, rate in rates.items() if rate is not None]


def _latency_table(summary: Summary) -> Iterator[str]:
    if not summary["completed_requests"]:
        yield "Nothing completed, so there are no latencies."
        return
    lines = [
        f"{label:<22}" + "".join(f" {summary[f'{column}_{name}']:>12,.2f}" for column in _COLUMNS)
        for label, name in _LATENCIES.items()
        if summary.get(f"mean_{name}") is not None
    ]
    if lines:
        yield f"{'Latency, ms':<22}" + "".join(f" {column:>12}" for column in _COLUMNS)
        yield from lines


def _losses(result: Result) -> Iterator[str]:
    lost = [record for record in result.records if record.status not in (None, "completed")]
    for record in lost[:_EXAMPLES]:
        yield printable(f"{record.request.id} {record.status}" + (f": {record.reason}" if record.reason else ""))
    if len(lost) > _EXAMPLES:
        yield f"... and {len(lost) - _EXAMPLES:,} more; --report-jsonl lists them all"
