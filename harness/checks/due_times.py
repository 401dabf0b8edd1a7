"""When the turns of sessions and the requests of graphs were due, worked out from a log's `waits` and events alone."""

from collections import defaultdict
from math import inf
from typing import Any

from harness.checks.history import History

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
        self._occurring = {name for name in self.of if name in history.requests}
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
        """Return when the awaited event came, or infinity if it never did."""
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
