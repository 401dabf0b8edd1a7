"""Injecting faults from the calling process: into the wire, into worker processes, and into deadlines."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial

from harness.handoff import frames
from harness.handoff.protocol import Action
from harness.handoff.strikes import ACTION_AND_ANSWER, take_at_message
from harness.spec.faults import Delay, Fault, Kill, MessageName
from harness.targets.live.control import GiveUp, Resting, Resume, Struck
from harness.targets.live.journal import Flight
from harness.targets.live.loop import Loop
from harness.targets.live.relay import OTHER, Passage, Relay, Side
from harness.targets.recorder import Recorder


class _Tap:
    """The wire of one handoff that a fault names."""

    def __init__(self, loop: Loop, flight: Flight, faults: list[Fault], port: int, on_fault: Callable[[Fault], None]):
        self.flight = flight
        self.relay = Relay(loop, port, self._on_frame)
        self.rests: dict[Side, Resting] = {}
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

    def _has_rested(self, passage: Passage, side: Side) -> bool:
        rest = self.rests.get(side)
        return rest is not None and (rest.heard, rest.sent) == (passage.given[side], passage.taken[side])

    def _on_frame(self, passage: Passage, sender: Side, frame: frames.Frame) -> None:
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
        self, loop: Loop, faults: Iterable[Fault], recorder: Recorder, on_progress: Callable[[float], None]
    ) -> None:
        """`on_progress` is told until when a delay keeps the run waiting."""
        self._loop, self._recorder, self._on_progress = loop, recorder, on_progress
        self._faults: defaultdict[str, list[Fault]] = defaultdict(list)
        for fault in faults:
            self._faults[fault.request].append(fault)
        self._taps: dict[str, _Tap] = {}
        self.kills: deque[tuple[Flight, Kill]] = deque()
        """Due, and for the frontend to carry out."""

    def intercept(self, flight: Flight, port: int) -> tuple[int, tuple[Fault, ...]]:
        """The port at which this handoff's decode worker is to call, and the handoff's faults."""
        faults = self._faults.get(flight.request.id)
        if not faults:
            return port, ()
        tap = self._taps[flight.request.id] = _Tap(self._loop, flight, faults, port, self._record)
        return tap.relay.port, tuple(faults)

    def _record(self, fault: Fault) -> None:
        now = self._loop.now()
        self._recorder.add(now, "fault", fault.request, fault=fault.kind)
        self._on_progress(now + ((fault.delay_ms or 0.0) if isinstance(fault, Delay) else 0.0))

    def hear(self, notice: Resting | Struck) -> None:
        match notice:
            case Resting(request, side) if request in self._taps:
                self._taps[request].rests[side] = notice
            case Struck(Kill() as fault):
                self.kills.append((self._taps[fault.request].flight, fault))
            case Struck(fault):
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

    def _nudge(self, tap: _Tap) -> None:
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
