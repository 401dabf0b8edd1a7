"""A target as the suite sees it: what it declares, which cells are for it, and what each of them holds it to."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Final

from harness.adapter import CLIENTS_EVENTS
from harness.conformance.cases import Cell
from harness.conformance.expectations import check_expectations
from harness.conformance.fitting import fit, still_holding
from harness.errors import InputError, TargetError
from harness.events.log import FIELDS, EventLog
from harness.replayer.run import offline_log
from harness.rule_sets import find_rules
from harness.spec.capabilities import OWN_RULES, Capabilities
from harness.spec.features import PROMISES
from harness.targets.base import Serves, Target, TargetOptions, capabilities_of
from harness.targets.registry import own_rules
from harness.targets.support import Lack, as_declared, lacking
from harness.targets.table import TARGETS
from harness.workload.request import Scenario

REFERENCE: Final = "offline"
"""The target that writes the goldens, and with which every other is compared unless the user says otherwise."""
GOLDEN: Final = "golden"
NONE: Final = "none"


@dataclass(frozen=True, slots=True)
class Subject:
    """One target of a run."""

    name: str
    given: str
    """As it was typed, which may hold secrets."""
    target: Target
    capabilities: Capabilities | None = None
    error: TargetError | None = None
    """Why it could not be asked for them. Each of its cells fails with this."""

    @classmethod
    def of(cls, name: str, given: str, target: Target, options: TargetOptions) -> "Subject":
        try:
            declared, row = capabilities_of(target, options), TARGETS.get(given)
            return cls(name, given, target, row.capabilities if row and row.rules and not declared else declared)
        except TargetError as error:
            return cls(name, given, target, error=error)

    @property
    def has_own_rules(self) -> bool:
        return bool(self.capabilities and self.capabilities.rules == OWN_RULES)

    @property
    def rule_set(self) -> str | None:
        return self.capabilities.rule_set if self.capabilities else None

    def run(self, scenario: Scenario) -> EventLog:
        if self.error:
            raise self.error
        log = self.target.run(scenario)
        return as_declared(log, self.capabilities) if self.capabilities else log

    def rules_for(self, cell: Cell) -> str | None:
        """Return the rule set in whose terms the cell is put to it, or None if the cell is not for it."""
        if not self.capabilities or not (self.rule_set or self.has_own_rules):
            return cell.rules
        if cell.engine_type not in self.capabilities.engine_types:
            return None
        if self.rule_set:
            return self.rule_set if can_follow(cell, self.rule_set) else None
        # To a system with its own rules, the cells of a `rules` axis are all alike.
        if cell.coordinates.rules:
            return None
        if cell.timing_mode:
            # Without a rule set's quirks, the invariants describe a handoff that has a coordinator.
            return None if cell.scenario.spec.pools[0].rank.rule_set.polls else cell.rules
        # Only under a real engine's rules does a header state every limit.
        default = find_rules(cell.engine_type).name
        return default if can_follow(replace(cell, names_rules=False), default) else cell.rules


@dataclass(slots=True)
class Trial:
    """A cell as it is put to one target."""

    cell: Cell
    against: str
    """`offline`, `golden`, `none`, or the name of another target."""
    refusal: str | None = None
    """Why it cannot be run at all."""
    shortfall: str | None = None
    """Why it cannot be judged in full."""
    needs: list[str] = field(default_factory=list)
    """All that the capabilities would have to gain for that."""
    changes: str = ""
    """What was fitted to the limits."""
    not_for_it: list[str] = field(default_factory=list)
    """The places of the expectations that only a rule set must meet."""


def prepare(cell: Cell, subject: Subject, against: str, other: Subject | None = None) -> Trial:
    """Choose the rules, expectations and sizes. The cell must be one for which both targets have `rules_for`."""
    if against == REFERENCE and subject.has_own_rules:
        against = NONE
    # A target that declares nothing claims to follow the replayer only by being compared with it.
    follows_rules = against != NONE and (not subject.has_own_rules if subject.capabilities else against == REFERENCE)
    trial = Trial(cell, against)
    if not follows_rules:
        trial.not_for_it = list(cell.only_for_rules)
        kept = {place: e for place, e in cell.expectations.items() if place not in cell.only_for_rules}
        trial.cell = replace(cell, expectations=kept)
    sides = [subject, *filter(None, [other])]
    leader = min(sides, key=lambda side: (not side.rule_set, not side.has_own_rules))
    trial.cell, trial.shortfall = _moved(trial.cell, leader.rules_for(cell) or cell.rules, leader.name)
    for side in reversed(sides):
        if side.capabilities:
            fitted = fit(trial.cell, side.capabilities)
            trial.cell, trial.changes = fitted.cell, ", ".join(filter(None, (trial.changes, fitted.changes)))
            for loss in fitted.lost:
                trial.shortfall = trial.shortfall or f"the case loses its point on {side.name}: {loss.reason}"
                trial.needs += [loss.addition] * (side is subject)
    for side in sides:
        for lack in _lacks(trial.cell, side.capabilities, follows_rules=follows_rules or side is other):
            trial.refusal = trial.refusal or f"{side.name} refuses it: {lack.reason}"
            trial.needs += [lack.addition] * (side is subject)
    if not trial.refusal and isinstance(subject.target, Serves):
        _serve(trial, subject.target.as_served(trial.cell.scenario))
    if trial.refusal:
        trial.needs += _undeclared_events(trial.cell, subject.capabilities)
    return trial


def _serve(trial: Trial, served: Scenario) -> None:
    """Limits cannot say all that a server shows, such as its lease, or that the two of a pair differ."""
    if served is not trial.cell.scenario:
        before, after = (still_holding(trial.cell.expectations, offline_log(s)) for s in (trial.cell.scenario, served))
        kept = {place: e for place, e in trial.cell.expectations.items() if place in after or place not in before}
        if len(kept) < len(trial.cell.expectations):
            trial.shortfall = trial.shortfall or "the case needs other settings than the server's"
        trial.cell = replace(trial.cell, scenario=served, expectations=kept)


def _lacks(cell: Cell, capabilities: Capabilities | None, *, follows_rules: bool) -> Iterator[Lack]:
    if capabilities:
        yield from lacking(capabilities, cell.scenario)
    for feature in cell.needs:
        if feature in PROMISES and follows_rules:
            continue
        if feature not in capabilities.features if capabilities else feature in PROMISES:
            yield Lack("features", feature, f"it does not declare the feature `{feature}`")


def _undeclared_events(cell: Cell, capabilities: Capabilities | None) -> list[str]:
    """List the events that a cell which is not run would need as well."""
    if not (capabilities and capabilities.events):
        return []
    observes = {kind: list(FIELDS[kind]) for kind in CLIENTS_EVENTS} | capabilities.events
    observes = {kind: [*fields, "pool", "worker"] for kind, fields in observes.items()}
    unseen = check_expectations(EventLog({"observes": observes}, []), cell.expectations).not_observable
    return [f"events: {name}" for name in sorted(unseen)]


def can_follow(cell: Cell, rules: str | None) -> bool:
    """Say whether a cell is about this rule set, or names none and is valid under it."""
    if rules is None or rules == cell.rules or cell.names_rules:
        return rules == cell.rules
    try:
        cell.under(rules)
    except InputError:
        return False
    return True


def under_own_rules(cell: Cell, target: str, python: str | None = None) -> tuple[Cell, str | None]:
    """Move a cell to the rule set of a built-in target. The cell must be one that `can_follow` it."""
    return _moved(cell, own_rules(target, python=python).get(cell.engine_type, cell.rules), target)


def _moved(cell: Cell, rules: str, target: str) -> tuple[Cell, str | None]:
    """Move a cell to other rules. Expectations that the replayer itself breaks there are left out, as the text says."""
    if rules == cell.rules:
        return cell, None
    moved = cell.under(rules)
    kept = still_holding(cell.expectations, offline_log(moved.scenario))
    left_out = ", ".join(place.rstrip(": ") for place in cell.expectations if place not in kept)
    reason = f"{target} follows {rules}, and these expectations need {cell.rules}: {left_out}"
    return replace(moved, expectations=kept), reason if left_out else None
