"""Under a real engine's rules each worker has one link, which its transfers share. A transfer's planned time is then
its work: what it would take alone. These need a virtual clock.
"""

from harness.checks.history import TOLERANCE_MS, History
from harness.checks.invariants.rule import Violations, invariant
from harness.checks.transfers import ROUNDING, Load, Transfer, by_ends, first_miss, transfers_of
from harness.events.log import Event

_NEEDS = "transfer_started.duration_ms transfer_completed source_held.worker destination_reserved.worker"


def _applies(history: History) -> bool:
    return history.shares_links and history.virtual


def _completion(history: History, one: Transfer) -> Event | None:
    return None if one.completed is None else history.requests[one.completed].first("transfer_completed")


@invariant(_NEEDS, applies=_applies, gathers=transfers_of)
def link_capacity(history: History, transfers: list[Transfer]) -> Violations:
    """No link carries more than its bandwidth."""
    for (source, destination), its_own in by_ends(one for one in transfers if one.completed is not None).items():
        if None in (source, destination) and (miss := first_miss(its_own)):
            link = f"prefill worker {source}" if destination is None else f"decode worker {destination}"
            why = f"the link of {link} needs until {miss[1]:.6f} ms for this and other transfers"
            yield _completion(history, miss[0]), why


@invariant(_NEEDS, applies=_applies, gathers=transfers_of)
def link_used(history: History, transfers: list[Transfer]) -> Violations:
    """A transfer takes no longer than its own work and that of the others which it meets on its two links."""
    loads = {ends: Load(its_own) for ends, its_own in by_ends(transfers).items()}
    for one in transfers:
        if one.completed is not None:
            out, into, both = (one.source, None), (None, one.destination), (one.source, one.destination)
            most_ms = loads[out].during(one) + loads[into].during(one) - loads[both].during(one)
            if one.end_ms > (one.start_ms + max(most_ms, one.work_ms)) * (1 + ROUNDING) + TOLERANCE_MS:
                why = f"it took {one.end_ms - one.start_ms:.6f} ms, but its links had work for only {most_ms:.6f} ms"
                yield _completion(history, one), why
