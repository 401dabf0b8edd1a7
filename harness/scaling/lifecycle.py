"""The states of one pool's workers, and the time that they are paid for. It has no clock of its own."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

WorkerState = Literal["starting", "active", "draining", "removed"]


class Transition(NamedTuple):
    worker: int
    prior: WorkerState | None
    state: WorkerState

    @property
    def kind(self) -> str:
        if (self.prior, self.state) == ("starting", "removed"):
            return "startup_canceled"
        return "worker_ready" if self.state == "active" else f"worker_{self.state}"


class Lifecycle:
    def __init__(self, workers: int, startup_delay_ms: float) -> None:
        self.active = list(range(workers))
        self.draining: list[int] = []
        self.starting: list[int] = []
        """All three are in ascending order."""
        self.most_paid = workers
        self.delay_ms = startup_delay_ms
        self._next_id = workers
        self._paid_seconds = self._paid_until_ms = 0.0

    @property
    def paid(self) -> int:
        return len(self.active) + len(self.starting) + len(self.draining)

    def worker_seconds(self, now: float) -> float:
        return self._paid_seconds + self.paid * (now - self._paid_until_ms) / 1000

    def _pay(self, now: float) -> None:
        self._paid_seconds, self._paid_until_ms = self.worker_seconds(now), now

    def scale_to(self, target: int, now: float) -> list[Transition]:
        """Add workers, or give up the newest: those that are starting before those that serve."""
        self._pay(now)
        transitions = []
        while len(self.active) + len(self.starting) < target:
            worker, self._next_id = self._next_id, self._next_id + 1
            (self.starting if self.delay_ms else self.active).append(worker)
            transitions.append(Transition(worker, None, "starting" if self.delay_ms else "active"))
        while len(self.active) + len(self.starting) > target:
            if self.starting:
                transitions.append(Transition(self.starting.pop(), "starting", "removed"))
            else:
                self.draining.append(self.active.pop())
                transitions.append(Transition(self.draining[-1], "active", "draining"))
        self.draining.sort()
        self.most_paid = max(self.most_paid, self.paid)
        return transitions

    def finish_starting(self, worker: int) -> Transition:
        self.starting.remove(worker)
        self.active.append(worker)
        return Transition(worker, "starting", "active")

    def remove(self, worker: int, now: float) -> Transition:
        self._pay(now)
        self.draining.remove(worker)
        return Transition(worker, "draining", "removed")


class LifecycleOperations:
    """Batches of worker transitions, in the form of Dynamo's `lifecycle_operations`."""

    def __init__(self, with_canceled: bool) -> None:
        self._with_canceled = with_canceled
        self.operations: list[dict[str, Any]] = []
        self._origins: dict[tuple[str, int], int] = {}
        """For each worker, the last decision that concerned it."""

    def record(
        self,
        now: float,
        pool: str,
        cause: str,
        tick: int | None,
        transitions: Sequence[Transition],
        after: Lifecycle,
        released: list[str],
    ) -> None:
        canceled = [t for t in transitions if t.kind == "startup_canceled" and self._with_canceled]
        drained = [t for t in transitions if t.kind == "worker_removed"]
        transitions = [*(t for t in transitions if t.state != "removed"), *canceled, *drained]
        if not transitions and not released:
            return
        ordinal = len(self.operations)
        if tick is not None:
            self._origins.update({(pool, t.worker): ordinal for t in transitions if t.state != "removed"})
        origins = [self._origins[pool, transition.worker] for transition in transitions]
        causes = set(origins) if tick is None else {self._origins[pool, transition.worker] for transition in canceled}
        self.operations.append(
            {
                "operation_ordinal": ordinal,
                "at_ms": now,
                "pool": pool,
                "cause": cause,
                "planner_tick_ordinal": tick,
                "origin_operation_ordinal": causes.pop() if len(causes) == 1 else None,
                "transitions": [
                    {
                        "worker_id": transition.worker,
                        "transition": "worker_removed" if transition.state == "removed" else transition.kind,
                        "prior_state": transition.prior,
                        "state": transition.state,
                        **({"reason": "startup_cancelled"} if transition in canceled else {}),
                        "origin_operation_ordinal": origin,
                    }
                    for transition, origin in zip(transitions, origins, strict=True)
                ],
                "state_after_batch": {
                    "active": list(after.active),
                    "starting": list(after.starting),
                    "draining": list(after.draining),
                },
                "topology_released_request_uuids": released,
            }
        )
