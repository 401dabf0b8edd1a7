"""The coordinator of one handoff: facts and outcomes in, numbered actions out.

It has no clock and owns nothing, so the offline replayer and the live workers drive the very same machine. The normal
path is `TRANSITIONS`. A stop fact or a failed action leaves it for cleanup, which cancels every side that was ever
asked for something and ends when both have answered. Repeats are ignored; anything else unexpected is an error.
"""

from typing import Final

from harness.handoff.protocol import Action, Fact, Order, Outcome, Phase, ProtocolError

Issued = list[tuple[int, Action]]
"""Actions for the driver to carry out, each with the number under which its outcome is reported."""

Step = tuple[Phase, Action | None]

_SUBMIT: Final[Step] = (Phase.SUBMITTING, Action.SUBMIT_PREFILL)
_RESERVE: Final[Step] = (Phase.ASKING, Action.RESERVE_DESTINATION)
_TRANSFER: Final[Step] = (Phase.STARTING, Action.START_TRANSFER)

_BOTH_ORDERS: Final[dict[tuple[Phase, Fact | Outcome | None], Step]] = {
    (Phase.SUBMITTING, Outcome.SUBMITTED): (Phase.PREFILLING, None),
    (Phase.ASKING, Outcome.ACCEPTED): (Phase.AWAITING_MEMORY, None),
    (Phase.STARTING, Outcome.SCHEDULED): (Phase.TRANSFERRING, None),
    (Phase.TRANSFERRING, Fact.TRANSFER_COMPLETED): (Phase.ACTIVATING, Action.ACTIVATE_DESTINATION),
    (Phase.ACTIVATING, Outcome.APPLIED): (Phase.RELEASING, Action.RELEASE_SOURCE),
    (Phase.RELEASING, Outcome.APPLIED): (Phase.SUCCEEDED, Action.COMPLETE),
    (Phase.RELEASING, Outcome.NOOP): (Phase.SUCCEEDED, Action.COMPLETE),
}

TRANSITIONS: Final[dict[Order, dict[tuple[Phase, Fact | Outcome | None], Step]]] = {
    Order.SOURCE_FIRST: {
        (Phase.NEW, None): _SUBMIT,
        (Phase.PREFILLING, Fact.SOURCE_HELD): _RESERVE,
        (Phase.AWAITING_MEMORY, Fact.DESTINATION_RESERVED): _TRANSFER,
        **_BOTH_ORDERS,
    },
    Order.DESTINATION_FIRST: {
        (Phase.NEW, None): _RESERVE,
        (Phase.AWAITING_MEMORY, Fact.DESTINATION_RESERVED): _SUBMIT,
        (Phase.PREFILLING, Fact.SOURCE_HELD): _TRANSFER,
        **_BOTH_ORDERS,
    },
}
"""(state, input) to (next state, action). The input None is the start."""

GOOD_OUTCOMES: Final[dict[Action, tuple[Outcome, ...]]] = {
    Action.SUBMIT_PREFILL: (Outcome.SUBMITTED,),
    Action.RESERVE_DESTINATION: (Outcome.ACCEPTED,),
    Action.START_TRANSFER: (Outcome.SCHEDULED,),
    Action.ACTIVATE_DESTINATION: (Outcome.APPLIED,),
    Action.RELEASE_SOURCE: (Outcome.APPLIED, Outcome.NOOP),
    Action.CANCEL_SOURCE: (Outcome.APPLIED, Outcome.NOOP),
    Action.CANCEL_DESTINATION: (Outcome.APPLIED, Outcome.NOOP),
    Action.COMPLETE: (),
}

STOP_FACTS: Final = frozenset({Fact.FAILED, Fact.TIMED_OUT, Fact.CANCELED})

_UNDO: Final = {Action.SUBMIT_PREFILL: Action.CANCEL_SOURCE, Action.RESERVE_DESTINATION: Action.CANCEL_DESTINATION}
_CLEARS: Final = {
    Action.CANCEL_SOURCE: Action.CANCEL_SOURCE,
    Action.RELEASE_SOURCE: Action.CANCEL_SOURCE,
    Action.CANCEL_DESTINATION: Action.CANCEL_DESTINATION,
}
"""Whose good outcome makes which cancel unnecessary to wait for."""

_DONE: Final = frozenset({Phase.SUCCEEDED, Phase.CANCELED})
_OFF_PATH: Final = _DONE | {Phase.CLEANING_UP}

# Looking up an enum's member takes as long as a whole transition.
_CLEANING_UP: Final = Phase.CLEANING_UP
_FAILED: Final = Outcome.FAILED


class Coordinator:
    __slots__ = ("_table", "actions", "facts", "outcomes", "phase", "uncleared")

    def __init__(self, order: Order) -> None:
        self._table = TRANSITIONS[order]
        self.phase = Phase.NEW
        self.actions: list[Action] = []
        """Everything issued so far; an action's number is its position."""
        self.outcomes: dict[int, tuple[Outcome, str | None]] = {}
        self.facts: tuple[Fact, ...] = ()
        self.uncleared: tuple[Action, ...] = ()
        """During cleanup, the cancels whose sides may still hold something."""

    @property
    def done(self) -> bool:
        return self.phase in _DONE

    def start(self) -> Issued:
        return self._follow(None) if self.phase is Phase.NEW else []

    def on_fact(self, fact: Fact) -> Issued:
        if self.phase in _OFF_PATH or fact in self.facts:
            return []
        if fact in STOP_FACTS:
            return self.clean_up()
        issued = self._follow(fact)
        self.facts += (fact,)
        return issued

    def on_outcome(self, number: int, outcome: Outcome, failure: str | None = None) -> Issued:
        """`failure` is the text of a `Failed` outcome."""
        if self.phase in _DONE:
            return []
        if not 0 <= number < len(self.actions):
            raise ProtocolError(f"outcome {outcome} for action {number}, which was never issued")
        action = self.actions[number]
        if number in self.outcomes:
            if self.outcomes[number] == (outcome, failure):
                return []
            raise ProtocolError(f"{action} ended as {self.outcomes[number][0]}, and now as {outcome}")
        if outcome not in GOOD_OUTCOMES[action] and (outcome is not Outcome.FAILED or action in _UNDO.values()):
            raise ProtocolError(f"{action} cannot end as {outcome}; allowed: {', '.join(GOOD_OUTCOMES[action])}")
        self.outcomes[number] = (outcome, failure)
        if self.phase is not _CLEANING_UP:
            return self.clean_up() if outcome is _FAILED else self._follow(outcome)
        if outcome is Outcome.FAILED:
            return []
        self.uncleared = tuple([cancel for cancel in self.uncleared if cancel is not _CLEARS.get(action)])
        return [] if self.uncleared else self.issue(Phase.CANCELED, Action.COMPLETE)

    def _follow(self, given: Fact | Outcome | None) -> Issued:
        step = self._table.get((self.phase, given))
        if step is None:
            allowed = ", ".join([str(word or "the start") for phase, word in self._table if phase is self.phase])
            raise ProtocolError(f"{given} came in state {self.phase}, which waits for {allowed}")
        return self.issue(step[0], step[1])

    def issue(self, phase: Phase, action: Action | None) -> Issued:
        self.phase = phase
        if action is None:
            return []
        self.actions.append(action)
        return [(len(self.actions) - 1, action)]

    def clean_up(self) -> Issued:
        # An action that is unanswered, or even failed, may still have taken effect.
        self.uncleared = tuple(cancel for action, cancel in _UNDO.items() if action in self.actions)
        if not self.uncleared:
            return self.issue(Phase.CANCELED, Action.COMPLETE)
        return [issued for cancel in self.uncleared for issued in self.issue(Phase.CLEANING_UP, cancel)]
