"""These give a KV transfer's size and duration. They do not apply to an aggregated run."""

from harness.checks.history import History, close
from harness.checks.invariants.handoff import handoff_invariant
from harness.checks.invariants.rule import Violations

_COST = "transfer.bytes_per_token transfer.bandwidth_gb_s transfer.fallback_ms"
_TIMER_SLACK_MS = 1e-3
"""A real timer may fire early by the resolution of its clock."""


def _cost_ms(history: History, tokens: int) -> float:
    link = history.header["transfer"]
    if not link["bytes_per_token"] or not link["bandwidth_gb_s"]:
        return float(link["fallback_ms"])
    return float(tokens * link["bytes_per_token"] / (link["bandwidth_gb_s"] * 1e9) * 1000)


def _charged(history: History, request: str) -> int | None:
    """The tokens that the timing mode charges, if the log shows them."""
    by_prompt = history.header["transfer"]["timing_mode"] == "full_prompt"
    step, name = ("arrived", "input_length") if by_prompt else ("destination_reserved", "missing_tokens")
    tokens: int | None = history.requests[request].value(step, name)
    return tokens


def _too_short(history: History, now_ms: float, due_ms: float) -> bool:
    return now_ms < due_ms - (0 if history.virtual else _TIMER_SLACK_MS) and not close(now_ms, due_ms)


@handoff_invariant(
    "transfer_started.tokens arrived.input_length destination_reserved.missing_tokens transfer.timing_mode"
)
def transfer_size(history: History) -> Violations:
    """A transfer is charged the prompt under `full_prompt`, and the missing tokens under `destination_missing`."""
    mode = history.header["transfer"]["timing_mode"]
    for event in history.of("transfer_started"):
        due = _charged(history, event["request"])
        if due is not None and event["tokens"] != due:
            yield event, f"the transfer is charged {event['tokens']} tokens, but {mode} charges {due}"


@handoff_invariant(f"transfer_started.tokens transfer_started.duration_ms {_COST}")
def transfer_cost(history: History) -> Violations:
    """A transfer's planned time is its bytes over the bandwidth, or the fallback if either is unset."""
    for event in history.of("transfer_started"):
        due_ms = _cost_ms(history, event["tokens"])
        if not close(event["duration_ms"], due_ms):
            yield event, f"{event['tokens']} tokens are planned to take {event['duration_ms']} ms, not {due_ms} ms"


@handoff_invariant("transfer_started.duration_ms transfer_completed header.clock")
def transfer_duration(history: History) -> Violations:
    """A transfer takes its planned time and any injected delay: at least that on a real clock or a shared link."""
    for event in history.of("transfer_completed"):
        req = history.requests[event["request"]]
        if start := req.first("transfer_started"):
            planned_ms = start["duration_ms"] + history.injected_transfer_delay(req)
            now_ms, due_ms = event["t_ms"], start["t_ms"] + planned_ms
            is_exact = history.virtual and not history.shares_links
            if not close(now_ms, due_ms) if is_exact else _too_short(history, now_ms, due_ms):
                yield event, f"the transfer took {now_ms - start['t_ms']:.6f} ms, not {planned_ms} ms"


@handoff_invariant(
    f"source_held destination_reserved destination_activated arrived.input_length transfer.timing_mode {_COST}"
)
def activation_waits(history: History) -> Violations:
    """From when both sides are ready until the activation, there is time for the transfer as far as its size shows."""
    for event in history.of("destination_activated"):
        req = history.requests[event["request"]]
        ready = [req.value(step, "t_ms") for step in ("source_held", "destination_reserved")]
        if None in ready:
            yield event, "activated although a side was never ready"
            continue
        cost_ms = _cost_ms(history, _charged(history, req.id) or 0)
        if _too_short(history, event["t_ms"], max(ready) + cost_ms):
            waited_ms = event["t_ms"] - max(ready)
            yield (
                event,
                f"activated {waited_ms:.6f} ms after both sides were ready, but the transfer takes {cost_ms} ms",
            )
