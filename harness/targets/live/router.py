"""The frontend's side of the placement contract: what the workers report becomes calls of a policy's hooks."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from harness.replayer.header import placement_name
from harness.replayer.recorder import Recorder
from harness.routing.placement import Placement, PlacementRefusedError, PlacementRequest
from harness.routing.policies import Policies, placement_policy
from harness.spec.replay import PoolSpec, ReplaySpec
from harness.targets.live.control import HALF_CLOSED, CacheChanged, Report
from harness.targets.live.io_loop import Clock
from harness.targets.live.journal import InFlightRequest
from harness.workload.prompts import to_path

Flight = TypeVar("Flight", bound=InFlightRequest)

_END_OF_PREFILL = {"agg": "first_token", "prefill": "source_held"}
_HEARD = frozenset(
    {"kv_stored", "kv_removed", "first_token", "source_held", "source_released", "terminal", HALF_CLOSED}
    | {"source_canceled", "destination_canceled"}
)


class Router(Generic[Flight]):
    """One pool's policy, and the requests that it holds or has placed."""

    def __init__(
        self,
        spec: ReplaySpec,
        pool: PoolSpec,
        clock: Clock,
        recorder: Recorder,
        on_placed: Callable[[Flight], None],
        on_refused: Callable[[Flight, str], None],
        lockstep: bool = False,
    ) -> None:
        self.policy = placement_policy(spec, pool, Policies())
        self._pool, self._clock, self._recorder = pool, clock, recorder
        self._logs_hearing = placement_name(spec) != "round_robin" and not lockstep
        self._last_step = "terminal" if pool.name != "prefill" else None if lockstep else "source_released"
        """The event on which a request has `left`. In lockstep a source's load lasts, as offline, for the handoff."""
        self._on_placed, self._on_refused = on_placed, on_refused
        self._outside: list[Flight] = []
        """Came while the only worker was being replaced."""
        self._unplaced: dict[str, Flight] = {}
        self._placed: set[str] = set()

    def place(self, flight: Flight) -> None:
        if not self.policy.workers and not self.policy.holds_without_workers:
            self._outside.append(flight)
            return
        request, block_size, now = flight.request, self._pool.rank.block_tokens, self._clock.now()
        try:
            placements = self.policy.place(
                PlacementRequest(request, to_path(flight.route, block_size), block_size), now
            )
        except PlacementRefusedError as refusal:
            self._on_refused(flight, str(refusal))
            return
        self._unplaced[request.id] = flight
        self._carry_out(placements)
        if request.id in self._unplaced:
            self._recorder.add(now, "queued", request.id, pool=self._pool.name)

    def hear(self, worker: int, report: Report) -> None:
        """Pass a report on to the policy. It took a while to get here, so the log says when the policy learnt of it."""
        name, ranks, now = self._pool.name, self._pool.role.dp_size, self._clock.now()
        if self._logs_hearing and any(event["kind"] in _HEARD for event in report.events):
            until_ms = report.events[-1]["t_ms"]
            self._recorder.events.extend(
                {"t_ms": now, "kind": "router_heard", "pool": name, "worker": rank, "until_ms": until_ms}
                for rank in range(worker * ranks, (worker + 1) * ranks)
            )
        for notice in report.notices:
            if isinstance(notice, CacheChanged) and self.policy.observes_kv:
                self.policy.observe(notice.scheduler_id, notice.changes, now)
        last_step = self._last_step
        # A first token that is also the last is only an end.
        leaving = {e["request"] for e in report.events if e["kind"] == last_step and e.get("output_length") == 1}
        for event in report.events:
            kind, request = event["kind"], event.get("request", "")
            if kind == last_step:
                self.left(request)
            elif kind == _END_OF_PREFILL.get(name) and request in self._placed and request not in leaving:
                self._carry_out(self.policy.prefill_completed(request, self._clock.now()))

    def left(self, request_id: str) -> None:
        if request_id in self._placed:
            self._placed.remove(request_id)
            self._carry_out(self.policy.request_terminal(request_id, self._clock.now()))

    def withdraw(self, request_id: str) -> None:
        """Take back a request that the policy is holding, if it is."""
        if self._unplaced.pop(request_id, None):
            self.policy.cancel_pending(request_id)

    def topology_settled(self) -> None:
        self._carry_out(self.policy.topology_settled(self._clock.now()))
        outside, self._outside = self._outside, []
        for flight in outside:
            self.place(flight)

    def _carry_out(self, placements: Sequence[Placement]) -> None:
        for placement in placements:
            flight = self._unplaced.pop(placement.request_id)
            flight.chosen[self._pool.name] = placement.scheduler_id
            self._placed.add(placement.request_id)
            self._recorder.placed(self._clock.now(), self._pool.name, placement)
            self._on_placed(flight)
