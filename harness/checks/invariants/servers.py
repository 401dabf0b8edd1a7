"""These apply to a [running server](../servers.md), and need no model of its engine."""

from functools import partial

from harness.checks.history import History
from harness.checks.invariants.rule import Violations, invariant
from harness.checks.verdict import shown
from harness.events.log import Event
from harness.util.formatting import counted

server_invariant = partial(invariant, applies=lambda history: bool(history.server), across=True)


def _because(event: Event) -> str:
    return f": {shown(event['reason'])}" if "reason" in event else ""


@server_invariant("leak")
def no_leak(history: History) -> Violations:
    """Once no client waits, every block and request is back within the engine's own bound, whatever went wrong."""
    for event in history.of("leak"):
        held = counted(event["used_blocks"], "block") if event.get("used_blocks") else "a request"
        yield event, f"{event.get('pool', 'a')} worker {event.get('worker', 0)} still holds {held}{_because(event)}"


@server_invariant("wrong_token")
def no_wrong_token(history: History) -> Violations:
    """A request gets the tokens that an aggregated reference gives, as far as that repeats itself and has no tie."""
    for event in history.of("wrong_token"):
        yield event, f"token {event.get('index', 0)} is wrong{_because(event)}"


@invariant("resent.status resent.output_length", applies=lambda history: history.sees("resent"))
def resent_is_whole(history: History) -> Violations:
    """A request that is sent again is either refused or answered in full."""
    for event in history.of("resent"):
        if event["status"] != "completed" and event["output_length"]:
            yield event, f"sent again, it broke off after {counted(event['output_length'], 'token')}{_because(event)}"
