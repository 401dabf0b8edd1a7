"""Faults on the wire. Each handoff that a fault names passes through a loopback relay in the frontend's process.

The relay repeats, drops or delays frames as the plan says, and breaks the connection for a `disconnect`. It also counts
frames. When both workers report that they wait for one, and none is under way, nothing but the deadline is left. The
relay then brings the deadline forward, so that the run need not wait for it.
"""

import socket
from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from harness.handoff.faults import FaultPlan
from harness.handoff.wiretap import PEER, Side, TappedFrame, Wiretap
from harness.replayer.recorder import Recorder
from harness.spec.faults import Fault
from harness.targets.live import wire
from harness.targets.live.control import Disconnect, GiveUp, Idle, Resume
from harness.targets.live.io_loop import IoLoop, Stream
from harness.targets.live.journal import InFlightRequest


class Relays:
    """The relays of one run."""

    def __init__(
        self, loop: IoLoop, faults: Iterable[Fault], recorder: Recorder, on_progress: Callable[[float], None]
    ) -> None:
        """`on_progress` is told until when a delay keeps the run waiting."""
        self._loop, self._on_progress = loop, on_progress
        self.plan = FaultPlan(faults, lambda fault: recorder.fault(loop.now(), fault))
        self._relays: dict[str, _Relay] = {}

    def intercept(self, flight: InFlightRequest, prefill_port: int) -> int:
        """Return the port at which this handoff's decode worker is to call."""
        if not self.plan.of(flight.request.id):
            return prefill_port
        relay = _Relay(self._loop, flight, self.plan, prefill_port, self._on_progress)
        self._relays[flight.request.id] = relay
        return relay.port

    def hear(self, notice: Idle | Disconnect) -> None:
        relay = self._relays.get(notice.request)
        if relay and isinstance(notice, Idle):
            relay.idle[notice.side] = notice
        elif relay:
            relay.cut()

    def poll(self) -> None:
        """Move on every handoff that waits for its relay. Call it after each turn of the loop."""
        for request, relay in list(self._relays.items()):
            if relay.flight.open_halves:
                relay.poll()
            else:
                self._relays.pop(request).close()


class _Relay:
    """One handoff's connection. When either side hangs up, so does the relay on the other."""

    def __init__(
        self,
        loop: IoLoop,
        flight: InFlightRequest,
        plan: FaultPlan,
        prefill_port: int,
        on_progress: Callable[[float], None],
    ) -> None:
        self.flight = flight
        self.idle: dict[Side, Idle] = {}
        """Each side's latest notice."""
        self._loop, self._plan, self._prefill_port, self._on_progress = loop, plan, prefill_port, on_progress
        self._server = wire.accept(loop, self._connect)
        self.port: int = self._server.getsockname()[1]
        self._tap = Wiretap()
        self._streams: dict[Side, Stream] = {}
        self._sent_by = dict.fromkeys(PEER, 0)
        self._sent_to = dict.fromkeys(PEER, 0)
        self._held_back: list[Callable[[], None]] = []
        """Frames that wait for the request's end."""
        self._delayed = 0
        """Frames that wait for a timer."""

    def cut(self) -> None:
        """Hang up on both sides. What has been forwarded still arrives."""
        for stream in self._streams.values():
            stream.close()

    def close(self) -> None:
        """Stop listening too. Call it only between turns of the loop."""
        self.cut()
        self._loop.selector.unregister(self._server)
        self._server.close()

    def poll(self) -> None:
        flight = self.flight
        while self._held_back and flight.terminal is not None:
            self._held_back.pop(0)()
        if not all(map(self._waits_for_a_frame, PEER)):
            return
        if self.idle["decode"].paused:
            # The fault that it waits for is not on its way after all.
            del self.idle["decode"]
            flight.workers["decode"].channel.send(Resume(flight.request.id))
        elif not self._delayed:
            del self.idle["prefill"]
            self._held_back.clear()  # They would overtake the abort that ends their request.
            reason = "the handoff had nothing left to wait for but handoff_session_timeout_ms"
            flight.workers["prefill"].channel.send(GiveUp(flight.handoff_id, reason))

    def _waits_for_a_frame(self, side: Side) -> bool:
        idle, stream = self.idle.get(side), self._streams.get(side)
        if idle is None or stream is None or not stream.open:
            return False
        return (idle.heard, idle.sent) == (self._sent_to[side], self._sent_by[side])

    def _connect(self, from_decode: socket.socket) -> None:
        sockets: dict[Side, socket.socket] = {"decode": from_decode, "prefill": wire.dial(self._prefill_port)}
        for side, sock in sockets.items():
            on_data = partial(self._on_data, side)
            self._streams[side] = Stream(self._loop, sock, on_data, lambda _: self.cut(), connecting=side == "prefill")

    def _on_data(self, sender: Side, data: bytes) -> None:
        for frame in self._tap.feed(sender, data):
            self._sent_by[sender] += 1
            forward = partial(self._forward, PEER[sender], frame)
            copies, delay_ms = self._plan.at_message(self.flight.request.id, frame.name)
            if delay_ms is None:
                for _ in range(copies):
                    forward()
            elif delay_ms == inf:
                self._held_back.append(forward)
            else:
                self._delayed += 1
                self._on_progress(self._loop.now() + delay_ms)
                self._loop.call_later(delay_ms, partial(self._end_delay, forward))

    def _end_delay(self, forward: Callable[[], None]) -> None:
        self._delayed -= 1
        forward()

    def _forward(self, receiver: Side, frame: TappedFrame) -> None:
        self._streams[receiver].write(frame.data)
        self._sent_to[receiver] += 1
