"""Telling a stall of Dynamo's processes from slow work, and describing it."""

from collections.abc import Mapping

from harness.events.log import EventLog
from harness.replayer.run import offline_log
from harness.targets.dynamo.cluster.stack import Stack
from harness.targets.dynamo.quirks import Quirks, explain_deadlock
from harness.targets.http.metrics import Gauges, WorkerId
from harness.workload.request import Scenario

_GRACE_S = 5.0
_SEEN = frozenset({"arrived", "token", "terminal", "source_held", "destination_reserved", "destination_activated"})


class Watchdog:
    """Counts the waits of a supervisor, not the clock, so a host that freezes for a while raises no alarm."""

    def __init__(self, scenario: Scenario, quirks: Quirks, timeout_s: float | None) -> None:
        self._replay, self._quirks = offline_log(scenario), quirks
        self.limit_s = timeout_s or _GRACE_S + 2 * _longest_silence_ms(self._replay) / 1000
        self._silent_s = 0.0

    def progress(self) -> None:
        self._silent_s = 0.0

    def waited(self, seconds: float) -> bool:
        """Count a wait without progress, and return whether the run has stalled."""
        self._silent_s += seconds
        return self._silent_s > self.limit_s

    async def explain(self, stack: Stack) -> str:
        gauges = await stack.metrics.read()
        sentences = [f"no token and no handoff frame came for {self.limit_s:.3g} s, and no error"]
        for (pool, number), reading in gauges.items():
            if not reading.idle:
                process = stack.pools[pool][number].process
                process.catch_up()
                said = f", and last logged: {process.last_warning}" if process.last_warning else ""
                sentences.append(f"The {pool} worker {number} has {reading}{said}")
        return ". ".join(sentences) + (explain_deadlock(self._replay) if self.is_the_deadlock(gauges) else "")

    def is_the_deadlock(self, gauges: Mapping[WorkerId, Gauges]) -> bool:
        """Recognize the deadlock strictly, since a known divergence accepts any stall that is explained as it."""
        broken = {(e["pool"], e["worker"]) for e in self._replay.events if e["kind"] == "unblocked" and e["holder"]}
        stuck = {place: reading for place, reading in gauges.items() if reading.waiting or reading.running}
        return bool(stuck) and all(
            place in broken
            and self._quirks.deadlocks_on_handoffs
            # One waits for blocks, and another behind it holds them.
            and (reading.waiting or 0) >= 2
            and reading.used_blocks
            and not reading.running
            for place, reading in stuck.items()
        )


def _longest_silence_ms(replay: EventLog) -> float:
    longest, last_ms, in_flight = 0.0, 0.0, 0
    for event in replay.events:
        if event["kind"] in _SEEN or event["kind"] == "time_limit":
            if in_flight:
                longest = max(longest, event["t_ms"] - last_ms)
            last_ms = event["t_ms"]
            in_flight += (event["kind"] == "arrived") - (event["kind"] == "terminal")
    return longest
