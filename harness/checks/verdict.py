"""What a judge concluded, and how that reads."""

import dataclasses
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import fill

from harness.checks.history import ALARMS
from harness.events.log import Event, Header
from harness.rule_sets import UNRECORDED_RULES
from harness.util.formatting import counted

BEFORE, AFTER = 4, 1
"""The events that an excerpt shows on each side."""
MOST_PLACES = 200
"""The places of one rule that a finding keeps. The rest are only counted."""
_LONGEST_LIST = 8


@dataclass(frozen=True, slots=True)
class Finding:
    """The first place at which one rule is broken."""

    rule: str
    request: str | None
    message: str
    context: Sequence[str] = ()
    """Lines for people: the values that differ, and the events around the place."""
    log: str | None = None
    """The name of the log that breaks an invariant, when two were judged."""
    others: int = 0
    """How many more places break the same rule."""
    events: Sequence[Event | None] = dataclasses.field(default=(), compare=False, repr=False)
    """The place, if there is one: the event that breaks an invariant, or what each of two logs has where they part."""
    field: str | None = None
    """What differs between two logs: `kind.field`, or the kind of an event that one of them lacks."""
    more: Sequence["Finding"] = dataclasses.field(default=(), compare=False, repr=False)
    """The earliest of the other places."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """What failed, what held, and what could not be judged. What could not be judged never counts as passed."""

    findings: Sequence[Finding] = ()
    passed: Sequence[str] = ()
    """Ids of the rules that were checked and held."""
    not_observable: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Id of each invariant that could not be checked, with the evidence that is missing."""
    not_compared: Sequence[str] = ()
    """What a comparison left out, and why."""
    scope: str = ""
    """What was judged, in a few words."""
    targets: Sequence[str] = ()
    """What wrote the logs, each with its version."""
    undecided: str | None = None
    """Why the level asked for could not be judged, through no fault of the target."""
    judged: int = 0
    """The requests whose end was judged."""
    requests: int = 0
    """All the requests of the workload."""
    rule_sets: Sequence[str] = ()
    """The engine rule sets that the logs name."""
    known_defects: Sequence[Finding] = ()
    """Broken invariants that the real system is known to break. They fail nothing. Each one's `log` is its rule set."""
    unseen: Sequence[str] = ()
    """What a server does not show, and what would make it."""

    @property
    def ok(self) -> bool:
        return bool(self.passed) and not self.findings and not self.undecided

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.render()

    @property
    def coverage(self) -> str:
        """How much was judged, in words."""
        rules = {*self.passed, *(finding.rule for finding in (*self.findings, *self.known_defects))}
        checked = f"{len(rules)} of {counted(len(rules | self.not_observable.keys()), 'rule')}"
        return f"judged {self.judged:,} of {counted(self.requests, 'request')} by {checked}" if self.requests else ""

    def render(self, reproduce: str | None = None) -> str:
        """The verdict for people. `reproduce` is a shell command, shown if the verdict is a failure."""
        word = "PASS" if self.ok else "NO VERDICT" if self.undecided and not self.findings else "FAIL"
        lines = [f"{word}: {'; '.join(filter(None, (self.coverage, self.scope)))}".removesuffix(": ")]
        if self.undecided:
            lines.append(_wrapped(f"Undecided: {self.undecided}."))
        for finding in self.findings:
            lines += ["", *_finding_lines(finding)]
        if self.findings:
            lines.append("")
        lines += (_wrapped(defect_note(defect)) for defect in self.known_defects)
        if self.targets:
            lines.append(f"{'Targets' if len(self.targets) > 1 else 'Target'}: {', '.join(self.targets)}.")
        if self.rule_sets:
            lines.append(f"Rule set{'s' * (len(self.rule_sets) > 1)}: {', '.join(self.rule_sets)}.")
        if self.passed:
            lines.append(f"Held: {counted(len(self.passed), 'rule')}.")
        if self.not_observable:
            lines += (_lacks_in_brief if self.findings else _lacks_by_rule)(self.not_observable)
        lines += _section("Not compared", self.not_compared)
        lines += _section("The server does not show", [printable(entry) for entry in self.unseen])
        if reproduce and not self.ok:
            lines += ["", f"Reproduce: {reproduce}"]
        return "\n".join(lines)


def defect_note(defect: Finding) -> str:
    more = f" (and {counted(defect.others, 'more request')})" if defect.others else ""
    return f"Known defect of {defect.log} [{defect.rule}], request {shown(defect.request)}{more}: {defect.message}."


def _finding_lines(finding: Finding) -> Iterator[str]:
    where = f" in {finding.log}" if finding.log else ""
    who = "" if finding.request is None else f", request {shown(finding.request)}"
    yield f"[{finding.rule}]{where}{who}: {finding.message}"
    yield from (f"  {line}" for line in finding.context)
    if finding.others:
        yield f"  and {counted(finding.others, 'more place')}"


def _lacks_by_rule(not_observable: Mapping[str, str]) -> list[str]:
    rules = defaultdict(list)
    for rule, why in not_observable.items():
        rules[why].append(rule)
    return _section("Not observable", [f"{', '.join(ids)}: {why}" for why, ids in rules.items()])


def _lacks_in_brief(not_observable: Mapping[str, str]) -> list[str]:
    """Say only what is missing, and from which log: the full list of rule ids would bury a finding."""
    lacks = defaultdict(list)
    for why in dict.fromkeys(part for whys in not_observable.values() for part in whys.split("; ")):
        lack, _, logs = why.partition(" in ")
        lacks[logs].append(lack)
    reasons = "; ".join((logs and f"in {logs}: ") + ", ".join(what) for logs, what in lacks.items())
    return [_wrapped(f"Not observable: {counted(len(not_observable), 'rule')} ({reasons}).")]


def _section(title: str, entries: Sequence[str]) -> list[str]:
    return [f"{title}:", *(_wrapped(entry, "  - ") for entry in entries)] if entries else []


def _wrapped(text: str, bullet: str = "") -> str:
    return fill(text, 110, initial_indent=bullet, subsequent_indent=" " * (len(bullet) or 2), break_on_hyphens=False)


def targets_of(*headers: Header) -> list[str]:
    named = (
        f"{shown(header.get('target', 'unnamed'))} {shown(header['target_version'])}"
        if "target_version" in header
        else f"{shown(header['target'])} (version not reported)"
        for header in headers
        if "target" in header or "target_version" in header
    )
    return list(dict.fromkeys(named))


def rule_sets_of(*headers: Header) -> list[str]:
    named = [pool.get("rules") for header in headers for pool in header.get("pools", {}).values()]
    return list(dict.fromkeys(shown(rules or UNRECORDED_RULES) for rules in named)) if any(named) else []


def shown(value: object) -> str:
    """A value on one short line. Text from a log cannot smuggle control characters onto the terminal."""
    if isinstance(value, list):
        rest = [f"... {len(value) - _LONGEST_LIST:,} more"] if len(value) > _LONGEST_LIST else []
        return f"[{', '.join([*map(shown, value[:_LONGEST_LIST]), *rest])}]"
    if isinstance(value, str) and value and value.isprintable() and " " not in value:
        return value
    return json.dumps(value)


def printable(text: str) -> str:
    return text if text.isprintable() else json.dumps(text)


def excerpt(events: Sequence[Event], position: int) -> list[str]:
    """A few events around `position`, which is marked. A position past the end marks the absence of an event."""
    start = max(0, position - BEFORE)
    lines = [
        f"{'>' if index == position else ' '} {_event_line(event)}"
        for index, event in enumerate(events[start : position + AFTER + 1], start)
    ]
    return lines if position < len(events) else [*lines, f"> {'':>17}  (nothing more)"]


def excerpt_at(events: Iterable[Event], event: Event) -> list[str]:
    """The excerpt around this event or, if `events` has only copies, around the last that equals it."""
    before: deque[Event] = deque(maxlen=BEFORE)
    shown_events: list[Event] = []
    position = 0
    for other in events:
        if other == event and not (shown_events and shown_events[position] is event):
            shown_events, position = [*before, other], len(before)
        elif shown_events and len(shown_events) <= position + AFTER:
            shown_events.append(other)
        elif shown_events and shown_events[position] is event:
            break
        before.append(other)
    return excerpt(shown_events, position)


def _event_line(event: Event) -> str:
    # An alarm's reason is long, and its finding has it already.
    left_out = ("t_ms", "kind", "reason") if event["kind"] in ALARMS else ("t_ms", "kind")
    fields = (f"{key}={shown(value)}" for key, value in event.items() if key not in left_out)
    return f"{event['t_ms']:14.6f} ms  {' '.join((event['kind'], *fields))}"
