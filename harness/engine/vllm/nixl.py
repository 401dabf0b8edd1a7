"""vLLM's NIXL connector in pull mode: leases on the source, and reads and heartbeats on the destination.

A source holds a finished prefill's blocks until it hears that they were read or are not wanted, or their lease ends.
A destination renews, by heartbeats, the leases of the handoffs that it has not read yet. It keeps its own copy of each
deadline, and gives up a read that comes too close to it. Nobody tells the source of a read that has failed.
"""

from math import inf
from typing import Final

from harness.engine.polling import PollingScheduler
from harness.engine.sequence import Sequence

_LONGEST_MARGIN_S: Final = 5.0
_LEASE: Final = "its lease on the prefill worker (kv_lease_duration)"
_BROKEN: Final = "its transfer failed"


class NixlConnector:
    def __init__(self, scheduler: PollingScheduler, lease_s: int) -> None:
        self._scheduler = scheduler
        self._lease_ms = lease_s * 1000.0
        self._extension_ms = lease_s * 2 // 3 * 1000.0
        self._heartbeat_interval_ms = lease_s // 6 * 1000.0
        self._margin_ms = min(lease_s / 6, _LONGEST_MARGIN_S) * 1000.0

        self._held: dict[Sequence, None] = {}
        self._expired: list[Sequence] = []

        self._unread: dict[Sequence, None] = {}
        self._new: dict[Sequence, None] = {}
        """The handoffs whose leases are kept alive, and those of them that have had no heartbeat."""
        self._next_heartbeat_ms = -inf
        self._unwanted: list[Sequence] = []
        self._to_read: list[Sequence] = []
        self._reading: dict[Sequence, None] = {}
        self._unreachable: set[Sequence] = set()
        """Their wire broke before their read began."""
        self._failed_at_once: dict[Sequence, str | None] = {}

    @property
    def is_busy(self) -> bool:
        """Whether blocks are tied up that a message or a timer will free."""
        return bool(self._held or self._expired or self._to_read or self._reading or self._failed_at_once)

    def next_timer_ms(self) -> float:
        if self._unread:
            return self._scheduler.now if self._new else self._next_heartbeat_ms
        due_ms = inf
        for sequence in self._held:
            due_ms = min(due_ms, sequence.lease_ms)
        return due_ms

    def is_idle(self) -> bool:
        """Whether it waits only for a message or a timer."""
        has_news = self._expired or self._unwanted or self._to_read or self._failed_at_once
        return not has_news and self.next_timer_ms() > self._scheduler.now

    def launch(self) -> None:
        """Do the connector's part of a batch that has just been chosen."""
        if self._unread:
            self._send_heartbeats()
        if self._unwanted or self._to_read:
            self._start_reads()
        if self._held:
            self._expire_leases()

    # The source

    def hold(self, sequence: Sequence) -> None:
        sequence.lease_ms = self._scheduler.now + self._lease_ms
        self._held[sequence] = None

    def _expire_leases(self) -> None:
        for sequence in [sequence for sequence in self._held if sequence.lease_ms <= self._scheduler.now]:
            del self._held[sequence]
            self._expired.append(sequence)

    def finished_sending(self) -> list[Sequence]:
        """Read the destinations' messages. Return the sequences that need be held no longer."""
        done = []
        for message, sequence in self._scheduler.inbox:
            if sequence not in self._held:
                continue
            if message == "heartbeat":
                self._extend(sequence)
            elif message in ("transfer_completed", "cancel"):
                del self._held[sequence]
                done.append(sequence)
        done += self._expired
        self._expired.clear()
        return done

    # The destination

    def expect(self, sequence: Sequence) -> None:
        self._unread[sequence] = self._new[sequence] = None

    def read(self, sequence: Sequence) -> None:
        self._to_read.append(sequence)

    def give_up(self, sequence: Sequence, *, tell_source: bool) -> None:
        """Stop the heartbeats of a handoff that has ended. A read that has started goes on."""
        self._stop_heartbeats(sequence)
        if tell_source:
            self._unwanted.append(sequence)

    def _send_heartbeats(self) -> None:
        """One goes out for each new handoff at once, and for all of them at every interval."""
        now = self._scheduler.now
        for_all = now >= self._next_heartbeat_ms
        if for_all:
            self._next_heartbeat_ms = now + self._heartbeat_interval_ms
        for sequence in self._unread if for_all else self._new:
            self._scheduler.send("heartbeat", sequence)
            # It counts as received once it is sent.
            if now + self._margin_ms <= sequence.lease_ms:
                self._extend(sequence)
        self._new.clear()

    def _stop_heartbeats(self, sequence: Sequence) -> None:
        if sequence in self._unread:
            del self._unread[sequence]
        if sequence in self._new:
            del self._new[sequence]

    def _start_reads(self) -> None:
        for sequence in self._unwanted:
            self._scheduler.send("cancel", sequence)
        for sequence in self._to_read:
            if self._is_expiring(sequence):
                self._failed_at_once[sequence] = f"{_LEASE} ran out before the transfer"
                continue
            self._scheduler.notify("start_transfer", sequence)
            if sequence in self._unreachable:
                self._failed_at_once[sequence] = _BROKEN
            else:
                self._reading[sequence] = None
        self._unwanted, self._to_read = [], []

    def finished_recving(self) -> dict[Sequence, str | None]:
        """Read the wire's news. Return the reads that have ended, each with the reason if it has failed."""
        ended: dict[Sequence, str | None] = {}
        for message, sequence in self._scheduler.inbox:
            if sequence not in self._reading:
                if message == "failed":
                    self._unreachable.add(sequence)
            elif message == "failed":
                ended[sequence] = _BROKEN
            elif message == "kv":
                ended[sequence] = f"{_LEASE} ran out during the transfer" if self._is_expiring(sequence) else None
        if self._failed_at_once:
            ended |= self._failed_at_once
            self._failed_at_once = {}
        for sequence in ended:
            self._reading.pop(sequence, None)
            self._stop_heartbeats(sequence)
        return ended

    def _extend(self, sequence: Sequence) -> None:
        sequence.lease_ms = max(sequence.lease_ms, self._scheduler.now + self._extension_ms)

    def _is_expiring(self, sequence: Sequence) -> bool:
        return self._scheduler.now + self._margin_ms >= sequence.lease_ms
