"""Saying when one of the quirks of Dynamo's model, which we reproduce, has shaped a result."""

from collections.abc import Iterator

from harness.report.result import Result
from harness.report.summary import Summary


def notes(result: Result, summary: Summary) -> Iterator[str]:
    pools = result.scenario.spec.pools
    most, first = summary["prefix_cache_reused_ratio"], summary["first_admission_prefix_cache_reused_ratio"]
    if most != first:
        yield (
            f"Dynamo's prefix_cache_reused_ratio is {most:.1%}, because it also counts what a request reuses of its "
            "own earlier work. The first-admission figure is the sharing between requests."
        )
    if summary["completed_requests"] and (last_ms := summary["duration_ms"] or 0.0) != summary["elapsed_ms"]:
        yield (
            f"These rates are over the whole run, elapsed_ms. Dynamo's duration_ms ends at the last completion, "
            f"at {last_ms / 1000:,.3f} s, so its throughput keys are higher."
        )
    serving = pools[-1]
    pays = serving.rank.backend == "sglang" or serving.rank.timing_model.type == "linear"
    if summary["preemptions"] and (serving.name == "decode" or not pays):
        free = "anything on a decode worker" if serving.name == "decode" else "generated tokens"
        yield f"The model charges no time for recomputing {free}, so preemption looks cheaper than it is."
    if summary["preemptions"] and serving.rank.backend == "vllm" and serving.rank.preemption_mode == "fifo":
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
