"""What an invariant is, and the registry of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from harness.checks.history import Gatherer, History
from harness.events.log import Event

Violations = Iterator[tuple[Event | None, str]]
"""Each place that breaks a rule, with what is wrong there. The event is None if the fault is in no single one."""
Checker = Callable[..., Violations]


@dataclass(frozen=True, slots=True)
class Invariant:
    """A rule that every log must obey, whatever wrote it."""

    id: str
    sentence: str
    needs: tuple[str, ...]
    """The evidence without which it is not observable, in the notation of `History.sees`."""
    checker: Checker
    applies: Callable[[History], bool]
    """False if the set-up gives the rule nothing to say, as an aggregated run does to the rules of the handoff."""
    whole_run: bool
    """Whether it can be judged only on a run that came to its natural end."""
    across: bool
    """Whether the checker is given the entire log. Otherwise it is given each of `History.parts` in turn."""
    gathers: Gatherer | None
    """Takes from each part the little that a rule across requests needs. The checker is given the list of it too."""


INVARIANTS: dict[str, Invariant] = {}


def invariant(
    needs: str = "",
    *,
    applies: Callable[[History], bool] = lambda _: True,
    whole_run: bool = False,
    across: bool = False,
    gathers: Gatherer | None = None,
) -> Callable[[Checker], Checker]:
    """Register a checker. Its name is the id, which users rely on, and its docstring is the sentence.

    A checker must not depend on the order of events that normalization may swap. If it relates different requests, or
    a worker's events, it must say so with `across` or `gathers`. If it reads what the spec asked, it needs `lengths`.
    """

    def register(checker: Checker) -> Checker:
        name = checker.__name__.replace("_", "-")
        sentence, entire = checker.__doc__ or "", across or gathers is not None
        INVARIANTS[name] = Invariant(name, sentence, tuple(needs.split()), checker, applies, whole_run, entire, gathers)
        return checker

    return register


def in_order(history: History, *steps: str) -> Violations:
    """Each of these steps that the log shows may occur only after the one before it."""
    visible = [s for s in steps if history.sees(s.partition(" ")[0] + (".pool" if " on " in s else ""))]
    for earlier, later in pairwise(visible):
        for req in history.requests.values() if history.of(later.partition(" ")[0]) else ():
            position = req.positions.get(later)
            if position is not None and req.positions.get(earlier, position) >= position:
                yield req.events[position], f"{later} with no {earlier} before it"


def repeats(history: History, *kinds: str) -> Violations:
    """Every event of these kinds that is not its request's first of the kind."""
    seen = set()
    for event in history.of(*(kind for kind in kinds if history.count_requests(kind) < len(history.of(kind)))):
        step = event["request"], event["kind"]
        if step in seen:
            yield event, f"{event['kind']} again"
        seen.add(step)
