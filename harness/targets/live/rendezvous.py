"""Where the two halves of a handoff meet, in the prefill worker. Either may come first; nothing starts before both."""

from collections import OrderedDict
from functools import partial
from uuid import UUID

from harness.handoff import frames
from harness.handoff.protocol import Order
from harness.rule_sets import Rules
from harness.targets.live.control import HalfJob, HandoffSettings, Waiting
from harness.targets.live.faults import FaultySource
from harness.targets.live.passes import PassRunner
from harness.targets.live.session import LONE_HALF_MS, Link, Source


class Rendezvous:
    def __init__(self, rules: Rules, terms: HandoffSettings, runner: PassRunner) -> None:
        self.clock = runner.clock
        self._engine_type, self._order = rules.engine_type, Order.of(rules)
        self._terms, self._runner = terms, runner
        self._sources: dict[UUID, Source] = {}
        """Alone or in session."""
        self._callers: dict[UUID, Caller] = {}
        """Destinations that came first."""
        self._retired: OrderedDict[UUID, float] = OrderedDict()
        """Ids of past sessions, and when each may be used again."""

    def add_source(self, work: HalfJob) -> Source:
        handoff_id = work.identity.handoff_id
        refusal = "has a source already" if handoff_id in self._sources else self._refusal_if_retired(handoff_id)
        if refusal:
            refused = Source(work, self._terms, self._runner, self._order, lambda: None)
            refused.abort(f"handoff {handoff_id} {refusal}")
            return refused
        on_over = partial(self._retire, handoff_id)
        kind = FaultySource if work.job.faults else Source
        source = self._sources[handoff_id] = kind(work, self._terms, self._runner, self._order, on_over)
        if handoff_id in self._callers:
            self._callers[handoff_id].meet(source)
        else:
            self._announce(handoff_id)
        return source

    def give_up(self, handoff_id: UUID, reason: str) -> None:
        if handoff_id in self._sources:
            self._sources[handoff_id].abort(reason)

    def add_destination(self, caller: "Caller", handoff_id: UUID, registration: frames.Register) -> None:
        if refusal := self._refusal(handoff_id, registration):
            caller.dismiss(frames.Refusal(f"handoff {handoff_id} {refusal}"))
        elif handoff_id in self._sources:
            caller.meet(self._sources[handoff_id])
        else:
            self._callers[handoff_id] = caller
            self._announce(handoff_id)

    def _announce(self, handoff_id: UUID) -> None:
        if self._terms.ordered:
            self._runner.notices.append(Waiting(handoff_id))

    def forget(self, caller: "Caller", handoff_id: UUID) -> None:
        if self._callers.get(handoff_id) is caller:
            del self._callers[handoff_id]

    def _refusal(self, handoff_id: UUID, registration: frames.Register) -> str | None:
        if registration.order is not self._order:
            return f"has the order {self._order}, not {registration.order}"
        if registration.engine_type != self._engine_type:
            return f"has the engine type {self._engine_type}, not {registration.engine_type}"
        if handoff_id in self._callers or (handoff_id in self._sources and not self._sources[handoff_id].alone):
            return "has a destination already"
        return self._refusal_if_retired(handoff_id)

    def _refusal_if_retired(self, handoff_id: UUID) -> str | None:
        retired, now = self._retired, self.clock.now()
        while retired and next(iter(retired.values())) <= now:
            retired.popitem(last=False)
        return "is retired" if handoff_id in retired else None

    def _retire(self, handoff_id: UUID) -> None:
        del self._sources[handoff_id]
        self._retired[handoff_id] = self.clock.now() + self._terms.session_timeout_ms


class Caller:
    """A connection from a decode worker, until a session takes it over."""

    def __init__(self, rendezvous: Rendezvous, link: Link) -> None:
        self._rendezvous, self._link = rendezvous, link
        self._identity: frames.Identity | None = None
        too_late = frames.Abort(f"the source did not come within {LONE_HALF_MS / 1000:g} s")
        self._limit = rendezvous.clock.call_later(LONE_HALF_MS, partial(self.dismiss, too_late))

    def receive(self, frame: frames.Frame) -> None:
        if self._identity is None and isinstance(frame.message, frames.Register):
            self._identity = frame.identity
            self._rendezvous.add_destination(self, frame.identity.handoff_id, frame.message)
        else:
            self.dismiss(frames.Refusal("before the session begins, a destination sends one Register and no more"))

    def lost(self, reason: str) -> None:
        self.dismiss(frames.Refusal(reason))

    def meet(self, source: Source) -> None:
        if source.identity == self._identity:
            self._stop_waiting()
            source.begin(self._link)
        else:
            self.dismiss(frames.Refusal(f"the source of handoff {source.identity.handoff_id} has another identity"))

    def dismiss(self, last_message: frames.Message) -> None:
        self._stop_waiting()
        self._link.send(last_message)
        self._link.close()

    def _stop_waiting(self) -> None:
        self._limit.cancel()
        if self._identity is not None:
            self._rendezvous.forget(self, self._identity.handoff_id)
