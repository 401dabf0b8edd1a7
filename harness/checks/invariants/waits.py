"""Invariants of sessions and graphs: each request arrives when those that it waits for allow."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf
from typing import Any

from harness.checks.history import History, close
from harness.checks.invariants.rule import Breaches, invariant
from harness.checks.verdict import shown
from harness.events.log import Event

# When the requests of sessions and graphs were due, worked out from a log's `waits` and its events alone.


Wait = dict[str, Any]

_ENDS_A_SESSION = ("failed", "canceled")
_KEPT = {"arrived": ("t_ms", "input_length"), "terminal": ("t_ms", "status", "output_length")}


class Waits:
    def __init__(self, history: History) -> None:
        self._virtual, self._sees_status = history.virtual, history.sees("terminal.status")
        self.of: dict[str, Wait] = {wait["request"]: wait for wait in history.header.get("waits", ())}
        self._next_turn = {
            after["request"]: name for name, wait in self.of.items() if "play" not in wait for after in wait["after"]
        }
        named = self.of.keys() | {after["request"] for wait in self.of.values() for after in wait["after"]}
        self._occurring = {name for name in self.of if name in history.stories}
        self._firsts: dict[str, dict[str, tuple[Any, ...]]] = {kind: {} for kind in _KEPT}
        for event in history.of(*_KEPT) if named else ():
            if event["request"] in named:
                self._firsts[event["kind"]].setdefault(event["request"], tuple(map(event.get, _KEPT[event["kind"]])))
        self._play_failed_ms: defaultdict[str, float] = defaultdict(lambda: inf)
        for name, wait in self.of.items():
            if "play" in wait and self.value(name, "terminal", "status") not in (None, "completed"):
                failed_ms = self.value(name, "terminal", "t_ms")
                self._play_failed_ms[wait["play"]] = min(self._play_failed_ms[wait["play"]], failed_ms)

    def value(self, request: str, kind: str, name: str) -> Any:
        """A field of the first such event of a request that waits or is waited for, or None."""
        values = self._firsts[kind].get(request)
        return values[_KEPT[kind].index(name)] if values else None

    def trigger_ms(self, after: Wait) -> float:
        """Infinity if it never came."""
        time = self.value(after["request"], "arrived" if after["trigger"] == "dispatch" else "terminal", "t_ms")
        return inf if time is None else float(time)

    def due_ms(self, wait: Wait) -> float:
        times = [self.trigger_ms(after) + after["delay_ms"] for after in wait["after"]]
        return float(max([wait["not_before_ms"], *times]))

    def play_failed_ms(self, wait: Wait) -> float:
        return self._play_failed_ms[wait["play"]] if "play" in wait else inf

    def stopped_by(self, wait: Wait) -> str | None:
        """A request that this one waits for, and whose end forbids it to run."""
        fatal = (*_ENDS_A_SESSION, "rejected") if "play" in wait else _ENDS_A_SESSION
        ends = (after["request"] for after in wait["after"] if after["trigger"] == "completion")
        return next((name for name in ends if self.value(name, "terminal", "status") in fatal), None)

    def ends_session(self, request: str) -> bool:
        """Whether no turn comes after this one. If statuses are not shown, that is so where none did."""
        following = self._next_turn.get(request)
        status = self.value(request, "terminal", "status")
        if following is None or status in _ENDS_A_SESSION:
            return True
        return status is None and following not in self._occurring

    def excused(self) -> set[str]:
        """The requests that did not arrive, and did not have to."""
        absent = self.of.keys() - self._occurring
        if not self._sees_status:
            return absent
        excused = set()
        for name in absent:
            wait = self.of[name]
            # A real frontend may hear of the failure before it gets round to a request that was just due.
            if (failed_ms := self.play_failed_ms(wait)) < inf:
                if self.due_ms(wait) >= failed_ms or not self._virtual:
                    excused.add(name)
            elif "play" not in wait and self.stopped_by(wait):
                turn: str | None = name
                while turn in absent and turn not in excused:
                    excused.add(turn)
                    turn = self._next_turn.get(turn)
        return excused


# When the turns of a session and the requests of a graph arrive.


def _has_waits(history: History) -> bool:
    return "waits" in history.header


def _arrivals(history: History, waits: Waits) -> Iterator[tuple[Event, Wait]]:
    return ((event, waits.of[event["request"]]) for event in history.of("arrived") if event["request"] in waits.of)


@invariant("arrived terminal", applies=_has_waits)
def waits_kept(history: History) -> Breaches:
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
def released_when_due(history: History) -> Breaches:
    """On a virtual clock, a request that waits for others arrives as soon as it may."""
    waits = history.derived(Waits)
    for event, wait in _arrivals(history, waits):
        if event["t_ms"] > (due_ms := waits.due_ms(wait)) and not close(event["t_ms"], due_ms):
            yield event, f"arrived at {event['t_ms']} ms, but it was due at {due_ms} ms"


@invariant("arrived terminal.status", applies=_has_waits)
def failure_stops_the_rest(history: History) -> Breaches:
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
def prompt_extends(history: History) -> Breaches:
    """A turn that extends a prompt is as long as the turn before, its output and the added tokens together."""
    waits = history.derived(Waits)
    for event, wait in _arrivals(history, waits):
        for after in wait["after"] if "added_tokens" in wait else ():
            prompt = waits.value(after["request"], "arrived", "input_length")
            output = waits.value(after["request"], "terminal", "output_length")
            if None not in (prompt, output) and event["input_length"] != prompt + output + wait["added_tokens"]:
                yield event, f"has {event['input_length']} tokens, not {prompt} + {output} + {wait['added_tokens']}"
