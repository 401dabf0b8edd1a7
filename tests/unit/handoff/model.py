"""A model of everything around one coordinator: the two workers, the transfer and the wire. It shares no driver code.

A message, once sent, stays on the wire, and can be delivered at any later step, any number of times, or never. That
covers duplicates, reordering and loss without a bound on any of them. Either side can give up at any step, as it does
at its deadline or when the connection breaks, and then cancels its own half.
"""

from typing import NamedTuple

from harness.handoff.coordinator import Coordinator
from harness.handoff.protocol import Action, Fact, Order, Outcome, Phase, ProtocolError

CANCELS = (Action.CANCEL_SOURCE, Action.CANCEL_DESTINATION)
REMOTE = (Action.RESERVE_DESTINATION, Action.ACTIVATE_DESTINATION, Action.CANCEL_DESTINATION)
OCCUPIED = {"queued", "held", "pending", "reserved", "active"}


class Violation(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise Violation(rule)


class Mind(NamedTuple):
    """A coordinator's state, as a value."""

    phase: Phase = Phase.NEW
    actions: tuple = ()
    outcomes: frozenset = frozenset()
    facts: tuple = ()
    uncleared: tuple = ()


class World(NamedTuple):
    mind: Mind | None = Mind()
    """None once the source has left the session."""
    source: str = "absent"
    destination: str = "absent"
    transferring: bool = False
    local: tuple = ()
    """Numbered actions that the prefill worker has yet to carry out, in order."""
    outbound: frozenset = frozenset()
    """Numbered actions on their way to the destination, and the source's last word."""
    answered: frozenset = frozenset()
    """Those that the destination has carried out. It answers a repeat from memory, and that answer is still inbound."""
    inbound: frozenset = frozenset()
    """Facts and numbered outcomes on their way to the coordinator."""
    listening: bool = True
    """The destination is still in the session."""
    past: frozenset = frozenset()
    """What has really happened, whatever the coordinator believes."""

    def noting(self, happened):
        return self._replace(past=self.past | {happened})

    def telling(self, message):
        return self._replace(inbound=self.inbound | {message}) if self.mind else self

    def sending(self, message):
        return self._replace(outbound=self.outbound | {message}) if self.listening else self

    @property
    def settled(self):
        return not (self.mind or self.listening or self.transferring or {self.source, self.destination} & OCCUPIED)


class Model:
    def __init__(self, order):
        self.order = order
        self._reactions = {}

    def moves(self, world):
        """Each step that can come next, as (label, whether it is sure to come if nothing else does, next world)."""
        if world.mind:
            yield from self._coordinator(world)
            yield from self._prefill_worker(world)
            yield "the source gives up", False, _source_leaves(world)
        if world.listening:
            yield from _session_of_destination(world)
            yield "the destination gives up", False, _destination_gives_up(world)
        if world.mind and not world.listening:
            yield "the source finds the connection closed", True, _source_leaves(world)
        if world.listening and not world.mind and "Complete" not in world.outbound:
            yield "the destination hears Abort, or finds the connection closed", True, _destination_gives_up(world)
        if world.destination == "pending":
            reserved = world._replace(destination="reserved").noting("reserved")
            yield "memory is found", True, reserved.telling(Fact.DESTINATION_RESERVED)
        if world.destination == "active":
            yield "decoding ends", True, world._replace(destination="absent")

    def _coordinator(self, world):
        yield "start", True, self._hear(world, None)
        for stop in (Fact.FAILED, Fact.TIMED_OUT, Fact.CANCELED):
            yield stop, False, self._hear(world.noting("stopped"), stop)
        for message in world.inbound:
            failed = not isinstance(message, Fact) and message[1] is Outcome.FAILED
            yield message, True, self._hear(world.noting("stopped") if failed else world, message)

    def _prefill_worker(self, world):
        if world.local:
            (number, action), rest = world.local[0], world._replace(local=world.local[1:])
            yield from _ways_to_end(rest, number, action, *_on_source(rest, action))
        if world.source == "queued":
            yield "prefill ends", True, world._replace(source="held").noting("held").telling(Fact.SOURCE_HELD)
        if world.source == "held" and "transferred" in world.past:
            yield "the source lets go by itself", False, world._replace(source="absent")
        if world.transferring:
            arrived = world._replace(transferring=False).noting("transferred")
            yield "the transfer ends", True, arrived.telling(Fact.TRANSFER_COMPLETED)

    def _hear(self, world, given):
        key = world.mind, given
        if key not in self._reactions:
            self._reactions[key] = self._react(*key)
        mind, issued = self._reactions[key]
        if issued is None:
            require(_deserves_refusal(world.mind, given), "only an early fact or a failed cancel is refused")
            require(mind == world.mind, "a refused input changes nothing")
            return _source_leaves(world)
        if mind == world.mind and not issued:
            return world
        require(len(set(mind.actions)) == len(mind.actions), "each action is issued once")
        world = world._replace(mind=mind)
        for number, action in issued:
            self._check_issue(world, action)
            if action is Action.COMPLETE:
                return self._complete(world)
            numbered = number, action
            world = world.sending(numbered) if action in REMOTE else world._replace(local=(*world.local, numbered))
        return world

    def _react(self, mind, given):
        """What the real coordinator does. In place of the actions, None if it refuses the input."""
        coordinator = Coordinator(self.order)
        coordinator.phase, coordinator.facts, coordinator.uncleared = mind.phase, mind.facts, mind.uncleared
        coordinator.actions, coordinator.outcomes = list(mind.actions), dict(mind.outcomes)
        try:
            if given is None:
                issued = coordinator.start()
            else:
                issued = coordinator.on_fact(given) if isinstance(given, Fact) else coordinator.on_outcome(*given)
        except ProtocolError:
            issued = None
        actions, outcomes = tuple(coordinator.actions), frozenset(coordinator.outcomes.items())
        return Mind(coordinator.phase, actions, outcomes, coordinator.facts, coordinator.uncleared), issued

    def _check_issue(self, world, action):
        past = world.past
        if action in CANCELS:
            require("stopped" in past, "nothing is canceled without a cause")
        elif action is not Action.COMPLETE:
            require("stopped" not in past, "a stopped handoff does not go on")
        if action is Action.RESERVE_DESTINATION and self.order is Order.SOURCE_FIRST:
            require("held" in past, "source first: no reservation before the hold")
        if action is Action.SUBMIT_PREFILL and self.order is Order.DESTINATION_FIRST:
            require("reserved" in past, "destination first: no prefill before the reservation")
        if action is Action.START_TRANSFER:
            require({"held", "reserved"} <= past, "no transfer before hold and reservation")
        if action is Action.ACTIVATE_DESTINATION:
            require("transferred" in past, "no activation without a finished transfer")
        if action is Action.RELEASE_SOURCE:
            require("activated" in past, "no release before activation")

    def _complete(self, world):
        mind = world.mind
        for late in (None, *Fact, *((number, outcome) for number in range(len(mind.actions)) for outcome in Outcome)):
            if (mind, late) not in self._reactions:
                self._reactions[mind, late] = self._react(mind, late)
                require(self._reactions[mind, late] == (mind, []), "Complete is last")
        require(mind.actions[-1] is Action.COMPLETE, "Complete is last")
        require(world.source not in OCCUPIED, "the source is clear at Complete")
        if "stopped" in world.past:
            require(mind.phase is Phase.CANCELED, "a stopped handoff is canceled")
            # A reservation that its own cancel has overtaken is left to the Abort that follows.
            require(world.destination not in OCCUPIED or "overtaken" in world.past, "a canceled destination is clear")
            return _source_leaves(world)
        require(mind.phase is Phase.SUCCEEDED and "activated" in world.past, "an undisturbed handoff succeeds")
        return _source_leaves(world.sending("Complete"))


def _deserves_refusal(mind, given):
    if not isinstance(given, Fact):
        return given is not None and given[1] is Outcome.FAILED and mind.actions[given[0]] in CANCELS
    answer = {
        Fact.SOURCE_HELD: Outcome.SUBMITTED,
        Fact.DESTINATION_RESERVED: Outcome.ACCEPTED,
        Fact.TRANSFER_COMPLETED: Outcome.SCHEDULED,
    }.get(given)
    return answer is not None and all(outcome is not answer for _, (outcome, _) in mind.outcomes)


def _ways_to_end(before, number, action, after, outcome):
    """An action works, fails, or takes effect and is reported as failed all the same."""
    yield action, True, after.telling((number, outcome))
    yield f"{action} fails", False, before.telling((number, Outcome.FAILED))
    if action not in CANCELS:
        yield f"{action} fails after taking effect", False, after.telling((number, Outcome.FAILED))


def _on_source(world, action):
    if action is Action.SUBMIT_PREFILL:
        return world._replace(source="queued"), Outcome.SUBMITTED
    if action is Action.START_TRANSFER:
        return world._replace(transferring=True), Outcome.SCHEDULED
    outcome = Outcome.NOOP if world.source == "absent" else Outcome.APPLIED
    return world._replace(source="absent", transferring=False), outcome


def _on_destination(world, action):
    if action is Action.RESERVE_DESTINATION:
        if any(earlier is Action.CANCEL_DESTINATION for _, earlier in world.answered):
            world = world.noting("overtaken")
        return world._replace(destination="pending"), Outcome.ACCEPTED
    if action is Action.CANCEL_DESTINATION:
        return world._replace(destination="absent"), Outcome.NOOP if world.destination == "absent" else Outcome.APPLIED
    if world.destination != "reserved":
        return world, Outcome.FAILED
    return world._replace(destination="active").noting("activated"), Outcome.APPLIED


def _session_of_destination(world):
    for message in world.outbound - world.answered:
        if message == "Complete":
            yield "the destination hears Complete", True, _destination_leaves(world)
        else:
            taken = world._replace(answered=world.answered | {message})
            yield from _ways_to_end(taken, *message, *_on_destination(taken, message[1]))


def _source_leaves(world):
    return world._replace(mind=None, source="absent", transferring=False, local=(), inbound=frozenset())


def _destination_leaves(world):
    return world._replace(listening=False, outbound=frozenset(), answered=frozenset())


def _destination_gives_up(world):
    return _destination_leaves(world)._replace(destination="absent")
