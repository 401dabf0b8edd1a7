"""A worker's requests where there is no coordinator, and its mail to and from the other pool.

The two sides of a handoff write to each other over loopback TCP, a line of JSON for each message. The frontend passes
on mail whose receiver is not known yet, and mail that follows a request's end, so that it hears of that end first.
"""

import socket
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import cast

import msgspec

from harness.engine.core import EngineCore
from harness.engine.polling import Message, Notice, PollingCore
from harness.engine.sequence import Sequence, State
from harness.handoff.frames import MAX_FRAME_BYTES
from harness.targets.live import wire
from harness.targets.live.control import Job, Mail, Peer, Setup
from harness.targets.live.io_loop import IoLoop, Stream
from harness.targets.live.passes import PassRunner


class _Envelope(msgspec.Struct):
    mail: Mail
    sender: int
    origin_ns: int
    """The sender may have heard of a skipped wait before the receiver has."""


class Post:
    """One connection to each worker that is written to."""

    def __init__(self, loop: IoLoop, on_mail: Callable[[Mail], None], listens: bool) -> None:
        self._loop, self._on_mail = loop, on_mail
        self.port: int = wire.accept(loop, self._on_accepted).getsockname()[1] if listens else 0
        self.balance = Counter[tuple[int, int]]()
        self._streams: dict[int, Stream] = {}

    def send(self, port: int, mail: Mail) -> None:
        if port not in self._streams:
            self._streams[port] = Stream(self._loop, wire.dial(port), _ignore, _ignore, connecting=True)
        self.balance[self.port, port] += 1
        self._streams[port].write(msgspec.json.encode(_Envelope(mail, self.port, self._loop.origin_ns)) + b"\n")

    def _on_accepted(self, sock: socket.socket) -> None:
        buffer = bytearray()
        stream: Stream = Stream(self._loop, sock, lambda data: self._read(buffer, stream, data), _ignore)

    def _read(self, buffer: bytearray, stream: Stream, data: bytes) -> None:
        *lines, buffer[:] = (buffer + data).split(b"\n")
        try:
            envelopes = [msgspec.json.decode(line, type=_Envelope) for line in lines]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            stream.close()  # It is none of our workers.
            return
        if len(buffer) > MAX_FRAME_BYTES:
            stream.close()
        for envelope in envelopes:
            self._loop.skip_to(envelope.origin_ns)
            self.balance[envelope.sender, self.port] -= 1
            self._on_mail(envelope.mail)


def _ignore(_: object) -> None:
    """A peer never answers on our connection, and the frontend is the one to notice its death."""


class Requests:
    def __init__(self, loop: IoLoop, runner: PassRunner, setup: Setup) -> None:
        self._runner, self._pool, self._terms = runner, setup.pool, setup.terms
        self.post = Post(loop, self.take, listens=setup.terms is not None and not setup.lockstep)
        self._sequences: dict[str, tuple[EngineCore, Sequence]] = {}
        """Kept for ever, as a scheduler answers mail about a request that is long gone."""
        self._early_mail: dict[str, list[Mail]] = defaultdict(list)
        self._ports: dict[str, int] = {}

    def take(self, message: Job | Mail | Peer) -> None:
        if isinstance(message, Peer):
            self._ports[message.request] = message.port
        elif isinstance(message, Job):
            rank, sequence = self._runner.ranks[message.rank], self._runner.sequence_for(message, self)
            self._sequences[sequence.id] = rank, sequence
            self._runner.submit(rank, sequence)
            for mail in self._early_mail.pop(sequence.id, ()):
                self.take(mail)
        elif message.request not in self._sequences:
            self._early_mail[message.request].append(message)
        else:
            self._read(*self._sequences[message.request], message)

    def _read(self, rank: EngineCore, sequence: Sequence, mail: Mail) -> None:
        if mail.message == "reserved":
            sequence.missing_tokens = mail.missing_tokens
        if mail.message == "kv" and rank.role == "prefill":
            # The link has taken its time, and the KV is the source's to deliver.
            if cast(PollingCore, rank).polling.sends_kv_of(sequence):
                self._send(sequence, "kv")
        elif mail.message != "reserve":
            self._runner.receive(rank, mail.message, sequence)

    def _send(self, sequence: Sequence, message: Message) -> None:
        mail = Mail(sequence.id, message, sequence.missing_tokens)
        if sequence.id in self._ports and sequence.status in (None, "completed"):
            self.post.send(self._ports[sequence.id], mail)
        else:
            self._runner.notices.append(mail)

    def finished(self, sequence: Sequence) -> None:
        runner, is_source = self._runner, self._pool.name == "prefill"
        if sequence.state == State.HELD:
            if self._pool.rank.rule_set.handoff == "source_first":
                runner.notices.append(Mail(sequence.id, "reserve", lease_ms=sequence.lease_ms))
        elif sequence.status in ("failed", "rejected") or (sequence.status == "completed" and not is_source):
            delivered = not is_source and (sequence.spans or sequence.status == "completed")
            length = sequence.generated if delivered else 0
            runner.recorder.terminal(runner.instant_ms, sequence.id, sequence.status, length, sequence.reason)

    def noticed(self, rank: EngineCore, notice: Notice) -> None:
        runner, (kind, sequence, message) = self._runner, notice
        if message is not None:
            self._send(sequence, message)
        elif kind == "reserved":
            runner.recorder.reserved(runner.instant_ms, rank, sequence)
        elif kind == "start_transfer" and self._terms:
            tokens = self._terms.cost.tokens(sequence.prompt_length, sequence.missing_tokens)
            runner.recorder.add(runner.instant_ms, "transfer_started", sequence.id, tokens=tokens)
        elif kind == "activated":
            runner.recorder.at(runner.instant_ms, "destination_activated", sequence.id, rank)
        else:
            # Only the frontend knows whether the handoff had succeeded, and corrects this if so.
            freed = "source_canceled" if rank.role == "prefill" else "destination_canceled"
            runner.recorder.at(runner.instant_ms, freed, sequence.id, rank)
