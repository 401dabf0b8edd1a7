"""Shrinking a failure while it fails for the same reason."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile

from harness.checks.verdict import Finding
from harness.errors import InputError
from harness.events.log import EventLog
from harness.hunt.deadline import require_time, until
from harness.hunt.documents import Json, changed, document_of, with_requests
from harness.hunt.judging import CRASH, Failure, Referee, first_in_trouble, troubles
from harness.hunt.reducing import Reducer
from harness.hunt.skipping import Skip, sift
from harness.targets.offline import offline_log
from harness.workload.request import Scenario
from harness.workload.scenario import load_scenario

_SMALL = 32


@dataclass(frozen=True, slots=True)
class Shrunk:
    failure: Failure
    runs: int
    finished: bool
    """False if the time ran out, or the user stopped it."""


def shrink(failure: Failure, referee: Referee, deadline: float, skips: Sequence[Skip] = ()) -> Shrunk:
    shrinker = _Shrinker(failure, referee, deadline, skips)
    try:
        with until(deadline):
            shrinker.run()
    except KeyboardInterrupt:
        return Shrunk(shrinker.best, shrinker.runs, finished=False)
    return Shrunk(shrinker.best, shrinker.runs, finished=True)


class _Shrinker:
    def __init__(self, failure: Failure, referee: Referee, deadline: float, skips: Sequence[Skip]) -> None:
        self.best, self.runs = failure, 0
        self._referee, self._deadline, self._skips = referee, deadline, skips
        self._one_at_a_time = failure.real_clock and failure.spec.get("max_in_flight") == 1
        self._troubles: frozenset[str] = frozenset()

    def run(self) -> None:
        scenario = load_scenario(self.best.spec)
        log = offline_log(scenario)
        troubled = first_in_trouble(log)
        self._troubles = frozenset(troubled)
        spec, finding = document_of(scenario), self.best.finding
        reducer = Reducer(spec, self._still_fails)
        suspected = sorted(troubled.items()) if finding.rule == "no-stall" else []
        guesses = (self._least_with(trouble, spec, _around(request, spec, log)) for trouble, request in suspected)
        any(map(reducer.attempt, chain(guesses, _around(finding.request, spec, log))))
        reducer.run()

    def _least_with(self, trouble: str, spec: Json, shortcuts: Iterator[Json]) -> Json:
        """A guess from the replayer alone. Each stall costs the target's whole time limit, and this saves most."""
        allowed = self._troubles

        def has_it(smaller: Json) -> bool:
            nonlocal allowed
            scenario = self._load(smaller)
            met = troubles(scenario) if scenario else frozenset()
            if holds := trouble in met and met <= allowed:
                allowed = met
            return holds

        guess = Reducer(spec, has_it)
        any(map(guess.attempt, shortcuts))
        guess.run()
        return guess.spec

    def _load(self, spec: Json) -> Scenario | None:
        require_time(self._deadline)
        if self._one_at_a_time and spec.get("max_in_flight") != 1:
            return None
        try:
            return load_scenario(spec)
        except InputError:
            return None

    def _still_fails(self, spec: Json) -> bool:
        scenario = self._load(spec)
        try:
            # A smaller cache must not turn a deadlock into a request that never fits, though both are stalls.
            if scenario is None or not (met := troubles(scenario)) <= self._troubles:
                return False
            self.runs += 1
            verdict = self._referee.judge(scenario)
        except InputError:
            return False
        findings, _ = sift(verdict, scenario, self._referee, self._skips)
        if not findings or _reason(findings[0]) != _reason(self.best.finding):
            return False
        self.best = replace(self._referee.failure(spec, verdict, findings), real_clock=self.best.real_clock)
        self._troubles = met
        return True


def _reason(finding: Finding) -> tuple[str | None, ...]:
    """What a smaller spec must still show first. A crash is told by its last line, without the numbers."""
    last_line = [finding.message, *filter(str.strip, finding.context)][-1] if finding.rule == CRASH else ""
    kind = next((event["kind"] for event in finding.events if event), None)
    return finding.rule, finding.log, finding.field or kind, re.sub(r"\S*\d\S*", "", last_line).partition("[")[0]


def _around(culprit: str | None, spec: Json, log: EventLog) -> Iterator[Json]:
    """Ever more of a long workload around one request. The cause is mostly near, and small runs are cheap."""
    order = [event["request"] for event in log.events if event["kind"] == "arrived"]
    if len(order) <= _SMALL:
        return
    sizes = [4**power for power in range(len(order).bit_length() // 2)]
    if culprit not in order:
        yield from (with_requests(spec, order[:size]) for size in sizes)
        return
    # What arrives after the culprit has ended cannot have harmed it.
    life = takewhile(lambda event: (event["kind"], event.get("request")) != ("terminal", culprit), log.events)
    at, end = order.index(culprit), sum(event["kind"] == "arrived" for event in life)
    worker_of = {e["request"]: e["worker"] for e in log.events if e["kind"] == "placed" and e["pool"] != "prefill"}
    pool = "workers" if "workers" in spec["topology"] else "decode"
    alone = changed(spec, [(("topology", pool, "initial_workers"), 1)])
    for size in sizes:
        near = order[max(at - size + 1, 0) : min(at + size, end)]
        # Leaving requests out moves the rest to other workers, so try those of the culprit's worker on one.
        yield with_requests(alone, [other for other in near if worker_of.get(other) == worker_of.get(culprit)])
        yield with_requests(spec, near)
        # A burst stands in for the backlog that the requests before had built up.
        burst = with_requests(alone, near)
        yield burst | {"requests": [row | {"arrival_time_ms": 0} for row in burst["requests"]]}
    yield with_requests(spec, order[:end])
