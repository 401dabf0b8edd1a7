"""Injecting faults from the calling process: into the wire, into worker processes, and into deadlines."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Final, Literal

from harness.handoff import frames
from harness.handoff.faults import ACTION_AND_ANSWER, take_at_message
from harness.handoff.frames import Frame
from harness.handoff.protocol import Action
from harness.replayer.recorder import Recorder
from harness.spec.faults import Delay, Fault, Kill, MessageName
from harness.targets.live import wire
from harness.targets.live.control import FaultFired, GiveUp, Idle, Resume
from harness.targets.live.io_loop import IoLoop
from harness.targets.live.journal import InFlightRequest
from harness.targets.live.session import Link, Listener

# A loopback relay between decode workers and one prefill worker. It knows frames, and nothing of who speaks them.


Side = Literal["prefill", "decode"]
OTHER: Final[dict[Side, Side]] = {"prefill": "decode", "decode": "prefill"}

OnFrame = Callable[["RelayConnection", Side, Frame], None]
"""Hears each frame and who sent it. It goes on when, and as often as, `RelayConnection.forward` is called."""


class RelayConnection:
    """One handoff's connection through the relay. When either side hangs up, so does the relay on the other."""

    def __init__(self, loop: IoLoop, caller: Link, prefill_port: int, on_frame: OnFrame) -> None:
        self._loop, self._prefill_port, self._on_frame = loop, prefill_port, on_frame
        self._links: dict[Side, Link] = {"decode": caller}
        self.open = True
        self.taken: dict[Side, int] = dict.fromkeys(OTHER, 0)
        """How many frames each side has sent."""
        self.given: dict[Side, int] = dict.fromkeys(OTHER, 0)
        """How many frames each side has been sent."""

    def take(self, sender: Side, frame: Frame) -> None:
        self.taken[sender] += 1
        self._on_frame(self, sender, frame)

    def forward(self, sender: Side, frame: Frame) -> None:
        if not self.open:
            return
        to = OTHER[sender]
        if to not in self._links:
            self._links[to] = wire.connect(self._loop, self._prefill_port, frame.identity, _End(self, to))
        self._links[to].send(frame.message)
        self.given[to] += 1

    def cut(self) -> None:
        """Hang up on both sides. What has been forwarded still arrives."""
        self.open = False
        for link in self._links.values():
            link.close()


class _End:
    def __init__(self, passage: RelayConnection, side: Side) -> None:
        self._passage, self._side = passage, side

    def receive(self, frame: Frame) -> None:
        self._passage.take(self._side, frame)

    def lost(self, reason: str) -> None:
        self._passage.cut()


class Relay:
    """Decode workers are given `port` in place of the prefill worker's."""

    def __init__(self, loop: IoLoop, prefill_port: int, on_frame: OnFrame) -> None:
        self._loop, self._prefill_port, self._on_frame = loop, prefill_port, on_frame
        self._server = wire.listen(loop, self._greet)
        self.port: int = self._server.getsockname()[1]
        self.passages: list[RelayConnection] = []

    def _greet(self, caller: Link) -> Listener:
        passage = RelayConnection(self._loop, caller, self._prefill_port, self._on_frame)
        self.passages = [*(other for other in self.passages if other.open), passage]
        return _End(passage, "decode")

    def cut(self) -> None:
        """Break every connection. New ones are still accepted."""
        for passage in self.passages:
            passage.cut()

    def close(self) -> None:
        """Only between turns of the loop."""
        self.cut()
        self._loop.selector.unregister(self._server)
        self._server.close()


class FaultProxy:
    """The wire of one handoff that a fault names."""

    def __init__(
        self, loop: IoLoop, flight: InFlightRequest, faults: list[Fault], port: int, on_fault: Callable[[Fault], None]
    ):
        self.flight = flight
        self.relay = Relay(loop, port, self._on_frame)
        self.rests: dict[Side, Idle] = {}
        self.held_back: list[Callable[[], None]] = []
        """Frames that wait for the request's end."""
        self.delayed = 0
        """Frames that wait for a timer."""
        self._loop, self._faults, self._on_fault = loop, list(faults), on_fault
        self._actions: dict[int, Action] = {}

    @property
    def quiet(self) -> bool:
        """Both sides wait for a frame, and none is under way."""
        return any(
            passage.open and all(self._has_rested(passage, side) for side in OTHER) for passage in self.relay.passages
        )

    def _has_rested(self, passage: RelayConnection, side: Side) -> bool:
        rest = self.rests.get(side)
        return rest is not None and (rest.heard, rest.sent) == (passage.given[side], passage.taken[side])

    def _on_frame(self, passage: RelayConnection, sender: Side, frame: frames.Frame) -> None:
        forward = partial(passage.forward, sender, frame)
        fault = take_at_message(self._faults, self._name(frame.message))
        if fault is None:
            forward()
            return
        self._on_fault(fault)
        if fault.kind == "duplicate":
            forward()
            forward()
        elif isinstance(fault, Delay) and fault.delay_ms is None:
            self.held_back.append(forward)
        elif isinstance(fault, Delay):
            self.delayed += 1
            self._loop.call_later(fault.delay_ms or 0.0, partial(self._end_delay, forward))

    def _end_delay(self, forward: Callable[[], None]) -> None:
        self.delayed -= 1
        forward()

    def _name(self, message: frames.Message) -> MessageName | None:
        match message:
            case frames.ActionRequest(number, action):
                self._actions[number] = action
                return ACTION_AND_ANSWER[action][0]
            case frames.ActionAck(number):
                return ACTION_AND_ANSWER[self._actions[number]][1]
            case frames.DestinationReserved():
                return "reserved"
        return None


class Injector:
    def __init__(
        self, loop: IoLoop, faults: Iterable[Fault], recorder: Recorder, on_progress: Callable[[float], None]
    ) -> None:
        """`on_progress` is told until when a delay keeps the run waiting."""
        self._loop, self._recorder, self._on_progress = loop, recorder, on_progress
        self._faults: defaultdict[str, list[Fault]] = defaultdict(list)
        for fault in faults:
            self._faults[fault.request].append(fault)
        self._taps: dict[str, FaultProxy] = {}
        self.kills: deque[tuple[InFlightRequest, Kill]] = deque()
        """Due, and for the frontend to carry out."""

    def intercept(self, flight: InFlightRequest, port: int) -> tuple[int, tuple[Fault, ...]]:
        """The port at which this handoff's decode worker is to call, and the handoff's faults."""
        faults = self._faults.get(flight.request.id)
        if not faults:
            return port, ()
        tap = self._taps[flight.request.id] = FaultProxy(self._loop, flight, faults, port, self._record)
        return tap.relay.port, tuple(faults)

    def _record(self, fault: Fault) -> None:
        now = self._loop.now()
        self._recorder.add(now, "fault", fault.request, fault=fault.kind)
        self._on_progress(now + ((fault.delay_ms or 0.0) if isinstance(fault, Delay) else 0.0))

    def hear(self, notice: Idle | FaultFired) -> None:
        match notice:
            case Idle(request, side) if request in self._taps:
                self._taps[request].rests[side] = notice
            case FaultFired(Kill() as fault):
                self.kills.append((self._taps[fault.request].flight, fault))
            case FaultFired(fault):
                self._taps[fault.request].relay.cut()

    def tend(self) -> None:
        """Move on every handoff that waits for us. Due after each turn of the loop."""
        for request, tap in list(self._taps.items()):
            if not tap.flight.open_halves:
                self._taps.pop(request).relay.close()
                continue
            while tap.held_back and tap.flight.terminal is not None:
                tap.held_back.pop(0)()
            if tap.quiet:
                self._nudge(tap)

    def _nudge(self, tap: FaultProxy) -> None:
        flight = tap.flight
        if tap.rests["decode"].paused:
            # The fault that it waits for is not on its way after all.
            del tap.rests["decode"]
            flight.workers["decode"].channel.send(Resume(flight.request.id))
        elif not tap.delayed:
            del tap.rests["prefill"]
            tap.held_back.clear()  # They would overtake the abort that ends their request.
            reason = "the handoff had nothing left to wait for but handoff_session_timeout_ms"
            flight.workers["prefill"].channel.send(GiveUp(flight.handoff_id, reason))
