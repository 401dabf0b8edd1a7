"""The summary of a run, from its log alone. As in `harness replay`, only completed requests count."""

from collections import Counter
from collections.abc import Iterator

from harness.checks.history import History, RequestHistory
from harness.checks.verdict import rule_sets_of
from harness.events.log import LIFECYCLE
from harness.events.replies import Reply
from harness.util.formatting import counted
from harness.view.memory import shows_holds
from harness.view.phases import Phases

NOT_OBSERVED = "not observed"

_PLACEMENTS = {"round_robin": "round robin", "kv_router": "KV router", "custom": "a custom policy"}


def status_of(req: RequestHistory) -> str:
    return (req.value("terminal", "status") or "ended") if "terminal" in req.positions else "unfinished"


class Totals:
    """Sums over a log's requests, each of which is added once."""

    def __init__(self) -> None:
        self.ends: Counter[str] = Counter()
        self.last_end_ms = 0.0
        self.stopped_early = 0
        self.cut_short = self.prompts = self.reused = self.outputs = self.uncounted = 0
        """Of the completed requests."""

    def add(self, req: RequestHistory, reply: Reply) -> None:
        self.ends[status_of(req)] += 1
        self.last_end_ms = max(self.last_end_ms, req.value("terminal", "t_ms") or 0.0)
        self.stopped_early += reply.stopped_early
        if req.completed:
            self.prompts += req.value("arrived", "input_length") or 0
            self.reused += req.value("admitted", "reused_input_tokens") or 0
            if reply.length is None:
                self.uncounted += 1
            else:
                self.outputs += reply.length
                self.cut_short += reply.length < (req.value("arrived", "requested_output_length") or 0)


def summary(history: History, totals: Totals) -> Iterator[tuple[str, str]]:
    """Labels with their texts. Every log gives the same labels."""
    header = history.header
    clock = f", {header['clock']} clock" if "clock" in header else ""
    yield "Target", f"{header.get('target', 'unnamed')} {header.get('target_version', '')}".strip() + clock
    cluster = " and ".join(_pool(history, pool) for pool in pools_of(history) if history.pools)
    remark = " at the start" if history.of(*LIFECYCLE) else "" if history.sees("placed") else ", as the spec has it"
    yield "Cluster", cluster + remark if cluster else NOT_OBSERVED
    ahead = ", asynchronous" * any(pool.get("async_scheduling", False) for pool in history.pools.values())
    yield "Rule set", " and ".join(rule_sets_of(header)) + ahead if rule_sets_of(header) else NOT_OBSERVED
    placed = history.sees("placed") or "placement" in header
    yield "Placement", _PLACEMENTS[header.get("placement", "round_robin")] if placed else NOT_OBSERVED

    ends, done, short = totals.ends.copy(), totals.ends["completed"], totals.cut_short
    ends["unfinished"] += len(_lost_in_stall(history))
    total = max(header.get("request_count", 0), ends.total())
    ends["not in the log" if history.of("stalled") else "never sent"] = total - ends.total()
    losses = [f"{count:,} {status}" for status, count in ends.items() if count and status != "completed"]
    completed = f"{done:,} of {total:,} completed" + f" ({short:,} cut short)" * bool(short)
    yield "Requests", ", ".join([completed, *losses])

    seconds = max([totals.last_end_ms, *(event["t_ms"] for event in history.of("time_limit"))]) / 1000
    prompts = totals.prompts if history.sees("arrived.input_length") else None
    outputs = None if totals.uncounted else totals.outputs
    sides = (("in", prompts), ("out", outputs))
    yield "Tokens", ", ".join(f"{side}: {NOT_OBSERVED}" if n is None else f"{n:,} {side}" for side, n in sides)
    yield "Duration", f"{seconds:,.3f} s" if done else "nothing completed"
    rates = (("{:,.2f} requests/s", done), ("{:,.1f} output tokens/s", outputs))
    yield "Throughput", ", ".join(text.format(n / seconds) for text, n in rates if seconds and n is not None) or "none"
    reused = totals.reused if history.sees("admitted.reused_input_tokens") else None
    share = f"{(reused or 0) / prompts:.1%} of prompt tokens, at first admission" if prompts else "no samples"
    yield "Prefix reuse", NOT_OBSERVED if reused is None or prompts is None else share
    yield "Preemptions", f"{len(history.of('preempted')):,}" if history.sees("preempted") else NOT_OBSERVED


def pools_of(history: History) -> list[str]:
    named: list[str] = [pool for pool in ("agg", "prefill", "decode") if pool in history.pools]
    return named or (["prefill", "decode"] if history.may_hand_off else ["agg"])


def _lost_in_stall(history: History) -> set[str]:
    """The requests that a stall names, and of which the log has nothing else."""
    named = list({request for event in history.of("stalled") for request in event.get("requests", ())})
    return {request for request, size in zip(named, history.sizes(named), strict=True) if not size}


def _pool(history: History, name: str) -> str:
    pool = history.pools.get(name, {})
    noun = " ".join(filter(None, (pool.get("engine_type"), None if name == "agg" else name, "worker")))
    text = counted(pool["workers"], noun) if "workers" in pool else f"{noun}s"
    if "num_blocks" not in pool or "block_size" not in pool:
        return text
    ranks = f"{pool['dp_size']} ranks of " if pool.get("dp_size", 1) > 1 else ""
    return f"{text} ({ranks}{pool['num_blocks']:,} blocks of {pool['block_size']} tokens)"


def alerts(history: History, totals: Totals) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    if not history.events:
        yield "The log has no events."
    for event in history.of("stalled"):
        left = f" with {counted(len(event['requests']), 'request')} unfinished" if "requests" in event else ""
        yield f"Stalled at {event['t_ms']:,.3f} ms{left}: {event.get('reason', 'no reason given').rstrip('.')}."
    for event in history.of("time_limit"):
        yield f"The time limit cut the run at {event['t_ms']:,.3f} ms."
    if early := totals.stopped_early:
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
