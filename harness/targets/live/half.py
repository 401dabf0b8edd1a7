"""What the two sides of a handoff session share: the link, the deadline, and giving up."""

from abc import ABC, abstractmethod
from typing import Final, Protocol

from harness.engine.sequence import Sequence, Status
from harness.handoff.frames import Frame, Message
from harness.handoff.transfer import TransferCost
from harness.targets.live.control import HALF_CLOSED, HalfJob, HandoffTerms
from harness.targets.live.passes import PassRunner

LONE_HALF_MS: Final = 30_000.0
"""How long one half waits for the other."""


class Listener(Protocol):
    def receive(self, frame: Frame) -> None: ...

    def lost(self, reason: str) -> None:
        """The connection has closed, or carried something that is no frame."""


class Link(Protocol):
    """A connection, as a session sees it. After `close` it sends nothing, and its listener hears nothing."""

    listener: Listener

    def send(self, message: Message) -> None: ...

    def close(self) -> None: ...


class Half(ABC):
    def __init__(self, work: HalfJob, terms: HandoffTerms, runner: PassRunner) -> None:
        self.identity = work.identity
        self._terms, self._runner, self._clock = terms, runner, runner.clock
        self._rank = runner.ranks[work.job.rank]
        self._sequence = runner.sequence_for(work.job, self)
        self._link: Link | None = None
        self._faults = list(work.faults)
        """Those that have yet to strike."""
        self._sent = 0
        self._over = False
        """The session has ended, though its cancel may still be waiting for the end of a pass."""
        self._began_ms: float | None = None
        self._cost: TransferCost | None = None
        """Known once the source holds the request."""
        self._missing_tokens: int | None = None
        """Known once the destination has reserved."""
        self._deadline = self._clock.call_later(LONE_HALF_MS, self._time_out)

    @abstractmethod
    def finished(self, sequence: Sequence) -> None:
        """The scheduler is done with this side's sequence."""

    @abstractmethod
    def abort(self, reason: str, status: Status = "failed") -> None:
        """Leave the session without the coordinator's cleanup, and cancel this side alone."""

    def lost(self, reason: str) -> None:
        self.abort(reason)

    @property
    def over(self) -> bool:
        return self._over

    def _send(self, message: Message) -> None:
        if self._link is not None:
            self._sent += 1
            self._link.send(message)

    def _transfer(self) -> tuple[int, float] | None:
        """The transfer's tokens and duration, as soon as they are known."""
        cost = self._cost
        if cost is None or (cost.mode == "destination_missing" and self._missing_tokens is None):
            return None
        tokens = cost.tokens(self._sequence.prompt_length, self._missing_tokens or 0)
        return tokens, cost.duration_ms(tokens)

    def _set_deadline(self) -> None:
        """The first call begins the session; later ones add the transfer."""
        if self._began_ms is None:
            self._began_ms = self._clock.now()
        _, transfer_ms = self._transfer() or (0, 0.0)
        self._deadline.cancel()
        due = self._began_ms + self._terms.session_timeout_ms + transfer_ms
        self._deadline = self._clock.call_at(due, self._time_out)

    def _time_out(self) -> None:
        if self._began_ms is None:
            self.abort(f"the other half of the handoff did not come within {LONE_HALF_MS / 1000:g} s")
        else:
            self.abort(f"the handoff outlasted handoff_session_timeout_ms {self._terms.session_timeout_ms:g}")

    def _leave(self) -> None:
        self._over = True
        self._deadline.cancel()
        if self._link is not None:
            self._link.close()

    def _report_end(self, status: Status, output_length: int, reason: str | None) -> None:
        self._runner.recorder.terminal(self._clock.now(), self._sequence.id, status, output_length, reason)

    def _report_closed(self, success: bool) -> None:
        self._runner.resume(self._sequence)
        self._runner.record(HALF_CLOSED, self._rank, self._sequence, outcome="success" if success else "canceled")
