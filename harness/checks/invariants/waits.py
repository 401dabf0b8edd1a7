"""These apply to sessions and graphs: to a log whose header has `waits`."""

from collections.abc import Iterator
from math import inf

from harness.checks.due_times import Wait, Waits
from harness.checks.history import History, close
from harness.checks.invariants.rule import Violations, invariant
from harness.checks.verdict import shown
from harness.events.log import Event


def _has_waits(history: History) -> bool:
    return "waits" in history.header


def _arrivals(history: History, waits: Waits) -> Iterator[tuple[Event, Wait]]:
    return ((event, waits.of[event["request"]]) for event in history.of("arrived") if event["request"] in waits.of)


@invariant("arrived terminal", applies=_has_waits)
def waits_kept(history: History) -> Violations:
    """A request arrives only after the turn or the dependencies that it waits for, and their delays."""
    waits = history.derived(Waits)
    for event, wait in _arrivals(history, waits):
        due_ms = waits.due_ms(wait)
        if due_ms == inf:
            after = next(after for after in wait["after"] if waits.trigger_ms(after) + after["delay_ms"] == inf)
            never = "arrives" if after["trigger"] == "dispatch" else "ends"
            yield event, f"it waits for {shown(after['request'])}, which never {never}"
        elif event["t_ms"] < due_ms and not close(event["t_ms"], due_ms):
            yield event, f"arrived at {event['t_ms']} ms, but it must wait until {due_ms} ms"


@invariant("arrived terminal", applies=lambda history: _has_waits(history) and history.virtual)
def released_when_due(history: History) -> Violations:
    """On a virtual clock, a request that waits for others arrives as soon as it may."""
    waits = history.derived(Waits)
    for event, wait in _arrivals(history, waits):
        if event["t_ms"] > (due_ms := waits.due_ms(wait)) and not close(event["t_ms"], due_ms):
            yield event, f"arrived at {event['t_ms']} ms, but it was due at {due_ms} ms"


@invariant("arrived terminal.status", applies=_has_waits)
def failure_stops_the_rest(history: History) -> Violations:
    """No turn follows one that failed or was canceled, and a play releases nothing once a request of it is lost."""
    waits = history.derived(Waits)
    for event, wait in _arrivals(history, waits):
        if cause := waits.stopped_by(wait):
            yield event, f"arrived, although {shown(cause)} ended as {waits.value(cause, 'terminal', 'status')}"
        # News of a failure takes time to reach a real frontend.
        elif history.virtual and event["t_ms"] > (failed_ms := waits.play_failed_ms(wait)):
            yield event, f"arrived, although its play failed at {failed_ms} ms"


@invariant(
    "arrived.input_length terminal.output_length",
    applies=lambda history: any("added_tokens" in wait for wait in history.header.get("waits", ())),
)
def prompt_extends(history: History) -> Violations:
    """A turn that extends a prompt is as long as the turn before, its output and the added tokens together."""
    waits = history.derived(Waits)
    for event, wait in _arrivals(history, waits):
        for after in wait["after"] if "added_tokens" in wait else ():
            prompt = waits.value(after["request"], "arrived", "input_length")
            output = waits.value(after["request"], "terminal", "output_length")
            if None not in (prompt, output) and event["input_length"] != prompt + output + wait["added_tokens"]:
                yield event, f"has {event['input_length']} tokens, not {prompt} + {output} + {wait['added_tokens']}"
