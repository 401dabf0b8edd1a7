"""The states of one pool's workers, and the time that they are paid for. It has no clock of its own."""

from typing import Literal, NamedTuple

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
