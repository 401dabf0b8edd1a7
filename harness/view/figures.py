"""The summary of a run, from its log alone. As in `harness replay`, only completed requests count."""

from collections import Counter
from collections.abc import Iterator

from harness.checks.history import History, RequestHistory
from harness.checks.verdict import rule_sets_of
from harness.events.log import LIFECYCLE
from harness.events.replies import reply_of
from harness.util.formatting import counted
from harness.view.memory import shows_holds
from harness.view.phases import Phases

NOT_OBSERVED = "not observed"

_PLACEMENTS = {"round_robin": "round robin", "kv_router": "KV router", "custom": "a custom policy"}


def status_of(req: RequestHistory) -> str:
    return (req.value("terminal", "status") or "ended") if "terminal" in req.positions else "unfinished"


def summary(history: History) -> Iterator[tuple[str, str]]:
    """Labels with their texts. Every log gives the same labels."""
    header, reqs = history.header, history.requests.values()
    clock = f", {header['clock']} clock" if "clock" in header else ""
    yield "Target", f"{header.get('target', 'unnamed')} {header.get('target_version', '')}".strip() + clock
    cluster = " and ".join(_pool(history, pool) for pool in pools_of(history) if history.pools)
    remark = " at the start" if history.of(*LIFECYCLE) else "" if history.sees("placed") else ", as the spec has it"
    yield "Cluster", cluster + remark if cluster else NOT_OBSERVED
    ahead = ", asynchronous" * any(pool.get("async_scheduling", False) for pool in history.pools.values())
    yield "Rule set", " and ".join(rule_sets_of(header)) + ahead if rule_sets_of(header) else NOT_OBSERVED
    placed = history.sees("placed") or "placement" in header
    yield "Placement", _PLACEMENTS[header.get("placement", "round_robin")] if placed else NOT_OBSERVED

    ends = Counter(map(status_of, reqs))
    ends["unfinished"] += len(_lost_in_stall(history))
    total = max(header.get("request_count", 0), ends.total())
    ends["not in the log" if history.of("stalled") else "never sent"] = total - ends.total()
    losses = [f"{count:,} {status}" for status, count in ends.items() if count and status != "completed"]
    done = [req for req in reqs if req.completed]
    replies = [reply_of(req.events, header) for req in done]
    asked = (req.value("arrived", "requested_output_length") or 0 for req in done)
    short = sum(reply.length is not None and reply.length < n for reply, n in zip(replies, asked, strict=True))
    completed = f"{len(done):,} of {total:,} completed" + f" ({short:,} cut short)" * bool(short)
    yield "Requests", ", ".join([completed, *losses])

    seconds = max((event["t_ms"] for event in history.of("terminal", "time_limit")), default=0.0) / 1000
    prompts = _total(history, done, "arrived", "input_length")
    lengths = [reply.length for reply in replies if reply.length is not None]
    outputs = sum(lengths) if len(lengths) == len(done) else None
    sides = (("in", prompts), ("out", outputs))
    yield "Tokens", ", ".join(f"{side}: {NOT_OBSERVED}" if n is None else f"{n:,} {side}" for side, n in sides)
    yield "Duration", f"{seconds:,.3f} s" if done else "nothing completed"
    rates = (("{:,.2f} requests/s", len(done)), ("{:,.1f} output tokens/s", outputs))
    yield "Throughput", ", ".join(text.format(n / seconds) for text, n in rates if seconds and n is not None) or "none"
    reused = _total(history, done, "admitted", "reused_input_tokens")
    share = f"{(reused or 0) / prompts:.1%} of prompt tokens, at first admission" if prompts else "no samples"
    yield "Prefix reuse", NOT_OBSERVED if reused is None or prompts is None else share
    yield "Preemptions", f"{len(history.of('preempted')):,}" if history.sees("preempted") else NOT_OBSERVED


def pools_of(history: History) -> list[str]:
    named: list[str] = [pool for pool in ("agg", "prefill", "decode") if pool in history.pools]
    return named or (["prefill", "decode"] if history.may_hand_off else ["agg"])


def _lost_in_stall(history: History) -> set[str]:
    """The requests that a stall names, and of which the log has nothing else."""
    return {request for event in history.of("stalled") for request in event.get("requests", ())} - set(history.requests)


def _total(history: History, reqs: list[RequestHistory], kind: str, name: str) -> int | None:
    return sum(req.value(kind, name) or 0 for req in reqs) if history.sees(f"{kind}.{name}") else None


def _pool(history: History, name: str) -> str:
    pool = history.pools.get(name, {})
    noun = " ".join(filter(None, (pool.get("engine_type"), None if name == "agg" else name, "worker")))
    text = counted(pool["workers"], noun) if "workers" in pool else f"{noun}s"
    if "num_blocks" not in pool or "block_size" not in pool:
        return text
    ranks = f"{pool['dp_size']} ranks of " if pool.get("dp_size", 1) > 1 else ""
    return f"{text} ({ranks}{pool['num_blocks']:,} blocks of {pool['block_size']} tokens)"


def alerts(history: History) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    if not history.events:
        yield "The log has no events."
    for event in history.of("stalled"):
        left = f" with {counted(len(event['requests']), 'request')} unfinished" if "requests" in event else ""
        yield f"Stalled at {event['t_ms']:,.3f} ms{left}: {event.get('reason', 'no reason given').rstrip('.')}."
    for event in history.of("time_limit"):
        yield f"The time limit cut the run at {event['t_ms']:,.3f} ms."
    if early := sum(reply_of(req.events, history.header).stopped_early for req in history.requests.values()):
        yield f"The target ended {early:,} of the replies early, so the latencies leave them out."
    for kind, noun in (("fault", "injected fault"), ("worker_lost", "lost worker"), ("unblocked", "broken deadlock")):
        if events := history.of(kind):
            yield f"{counted(len(events), noun)}, from {events[0]['t_ms']:,.3f} ms."


def blind_spots(history: History, phases: Phases) -> Iterator[str]:
    """What the log does not show, with what that does to the picture."""
    sees = history.sees
    if lost := _lost_in_stall(history):
        yield f"What {counted(len(lost), 'request')} did before the stall: the charts lack their load and memory."
    if not sees("terminal"):
        yield "The ends of requests: all count as unfinished."
    if not sees("arrived"):
        yield "Arrivals: there are no latencies, and a request begins at its first event."
    if not phases.admissions:
        yield "When a request is admitted: queue and prefill cannot be told apart, and KV use is unknown."
    elif not shows_holds(history):
        yield "When requests take and free memory: KV use is unknown."
    if not sees("first_token"):
        yield "First tokens: there is no time to first token, and prefill cannot be told from decode."
    if not sees("preempted"):
        yield "Preemptions: prefill, decode and KV use may include time spent preempted."
    if history.may_hand_off and not sees("source_held", "destination_reserved"):
        yield "The steps of the handoff."
    elif history.may_hand_off and not sees("transfer_started", "transfer_completed"):
        yield "When a transfer starts and ends: it cannot be told from the wait for the decode worker's pass."
    if not sees("kv_stored", "kv_removed"):
        yield "Cached blocks. A target that can see them needs capture.blocks in the spec."
