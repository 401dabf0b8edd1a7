"""When requests enter the system. A state machine without a clock, for offline and live drivers alike."""

from math import inf
from operator import attrgetter

from harness.engine.sequence import Status
from harness.workload.request import Request, Scenario


class Releaser:
    """Releases requests at their own times, or, under `max_in_flight`, whenever there is a free place."""

    def __init__(self, scenario: Scenario) -> None:
        self._unreleased = sorted(scenario.requests, key=attrgetter("arrival_ms"))[::-1]
        self._places = scenario.spec.max_in_flight
        self.next_ms = inf
        """When the next request is due: maybe in the past, and infinity if that depends on an end or none is left."""
        self._look_ahead()

    @property
    def exhausted(self) -> bool:
        return not self._unreleased

    def pop(self) -> Request:
        """Release the request that is due."""
        request = self._unreleased.pop()
        if self._places is not None:
            self._places -= 1
        self._look_ahead()
        return request

    def ended(self, request: Request, now: float, status: Status, output_length: int) -> None:
        if self._places is not None:
            self._places += 1
            self._look_ahead()

    def _look_ahead(self) -> None:
        if not self._unreleased or self._places == 0:
            self.next_ms = inf
        else:
            self.next_ms = self._unreleased[-1].arrival_ms if self._places is None else 0.0
