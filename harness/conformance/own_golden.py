"""A target's own goldens: its logs as they were, or only their outcomes where a log does not repeat."""

import os
import re
import shlex
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Final

from harness.checks.verdict import shown
from harness.conformance.golden import difference, foreign, keys_of, stored_header, write_golden
from harness.conformance.subject import Subject
from harness.errors import InputError
from harness.events.files import log_lines, read_log
from harness.events.log import Event, EventLog, Header, Observation, observed
from harness.events.normalize import normalize
from harness.spec.validation.router import has_random_routing
from harness.util.target_names import command_words, target_label
from harness.workload.request import Scenario

_STORES, _OUTCOMES = "stores", "outcomes"
_SET_UP: Final = ("request_count", "max_sim_time_ms", "max_in_flight", "placement", "pools", "transfer", "specified")
_ALWAYS: Final = {"terminal": frozenset({"status", "output_length"})}
_WITHOUT_RACES: Final = {
    "placed": frozenset({"pool", "worker"}),
    "admitted": frozenset({"pool", "worker", "reused_input_tokens"}),
}
_LONGEST_NAME = 80


def system_name(subject: Subject) -> str:
    """Return what a target's goldens call it."""
    if subject.capabilities and subject.capabilities.system:
        return subject.capabilities.system
    label = target_label(subject.given)
    if command_words(label) == command_words(subject.given):
        return label
    # The label hides the values of arguments. So few digits tell programs apart, and give no secret away.
    return f"{label} {sha256(subject.given.encode(errors='replace')).hexdigest()[:4]}"


def folder_beside(golden_folder: Path, system: str) -> Path:
    word = re.sub(r"[^\w.-]+", "_", system).replace("...", "").strip("._")[-_LONGEST_NAME:]
    return golden_folder.with_name(f"{golden_folder.name}-{word}")


def _only(log: EventLog, seen: Observation) -> list[Event]:
    kept = {kind: {"t_ms", "kind", "request", *fields} for kind, fields in seen.items()}
    return [{key: e[key] for key in e if key in kept[e["kind"]]} for e in log.events if e["kind"] in kept]


@dataclass(frozen=True, slots=True)
class Outcome:
    """What came of holding a log to its golden, or of writing that."""

    failure: str | None = None
    news: str | None = None
    """What was written."""
    advice: str | None = None
    expected: EventLog | None = None


@dataclass(frozen=True, slots=True)
class OwnGolden:
    """The golden of one cell on one target."""

    file: str
    folder: str
    system: str
    scenario: Scenario

    def check(self, log: EventLog, accept: str) -> Outcome:
        """Compare a log with it. `accept` is the command that would write it."""
        if not os.path.exists(self.file):
            return Outcome(f"{self.system} has no golden for this cell: {self.file} does not exist.\n\n{accept}")
        if refusal := foreign(self.file, self.system):
            return Outcome(refusal)
        try:
            golden = read_log(self.file)
        except InputError as error:
            return Outcome(f"{error}\n\n{accept}")
        outcomes, stored = golden.header.get(_STORES) == _OUTCOMES, golden.header.get("observes", {})
        fresh = self._stored_form(log, outcomes=outcomes, races=outcomes and _WITHOUT_RACES.keys().isdisjoint(stored))
        other_version = self._other_version(golden.header, log)
        golden = EventLog(
            {key: value for key, value in golden.header.items() if key != "target_version"}, golden.events
        )
        # A later release may describe the set-up in more detail. A kind of event that is new is a change.
        header = keys_of(golden.header, fresh.header, "", []) | {"observes": fresh.header["observes"]}
        if mismatch := difference(self.file, golden, EventLog(header, fresh.events), ("golden", self.system)):
            return Outcome(f"{mismatch}\n\n{other_version or accept}", expected=golden)
        return Outcome(advice=other_version)

    def update(self, log: EventLog, again: EventLog) -> Outcome:
        """Write as much of a sound log as that of a second run repeats."""
        header = stored_header(self.file)
        if refusal := foreign(self.file, self.system) or (header and self._other_version(header, log)):
            return Outcome(f"{self.file} was not written. {refusal}")
        first, second = (self._stored_form(one) for one in (log, again))
        if first != second:
            first, second = (self._stored_form(one, outcomes=True) for one in (log, again))
        if first != second:
            first, second = (self._stored_form(one, outcomes=True, races=True) for one in (log, again))
        if mismatch := difference("the second run", first, second, ("first", "second")):
            return Outcome(f"{self.file} was not written, because not even the outcomes repeat. In {mismatch}")
        text, existed = "".join(log_lines(first)), os.path.exists(self.file)
        if os.path.isfile(self.file) and Path(self.file).read_bytes() == text.encode():
            return Outcome()
        try:
            write_golden(self.file, text)
        except InputError as error:
            return Outcome(str(error))
        unsteady = log.header.get("clock") == "virtual" and _STORES in first.header
        advice = f"Where the logs of {self.system} do not repeat, its goldens have only outcomes." if unsteady else None
        return Outcome(news=f"{'updated' if existed else 'wrote'} {self.file}", advice=advice)

    def _other_version(self, golden: Header, log: EventLog) -> str | None:
        old, new = golden.get("target_version"), log.header.get("target_version")
        if old == new:
            return None
        return (
            f"The goldens of {self.system} are of version {shown(old or 'unknown')}, and this is version "
            f"{shown(new or 'unknown')}. To move to it, delete them and update: rm -r -- {shlex.quote(self.folder)}"
        )

    def _stored_form(self, log: EventLog, *, outcomes: bool = False, races: bool = False) -> EventLog:
        """Leave out the wording of reasons and, unless the whole log can repeat, all that a race can change."""
        kept = ("format", "version", "target_version", "clock", *_SET_UP)
        header = {"target": self.system} | {key: log.header[key] for key in kept if key in log.header}
        spec, seen = self.scenario.spec, observed(log)
        # A stall or a cut counts although no header declares it.
        seen |= {e["kind"]: frozenset() for e in log.events if e["kind"] in ("stalled", "time_limit")}
        if outcomes or log.header.get("clock") != "virtual" or has_random_routing(spec):
            alone = spec.max_in_flight == 1 and not (races or spec.faults or has_random_routing(spec))
            steady = _ALWAYS | (_WITHOUT_RACES if alone else {})
            seen = {kind: fields & seen[kind] for kind, fields in steady.items() if kind in seen}
            header[_STORES] = _OUTCOMES
            events = self._outcomes(_only(log, seen))
        else:
            events = list(normalize(EventLog(header, _only(log, seen))).events)
        header["observes"] = {kind: sorted(fields) for kind, fields in sorted(seen.items())}
        return EventLog(header, events)

    def _outcomes(self, events: list[Event]) -> list[Event]:
        """Order events by request, without times. A fault or a time limit may hit a request sooner or later."""
        spec, scenario = self.scenario.spec, self.scenario
        spreads = scenario.has_turns or scenario.is_graph or any(fault.kind == "kill" for fault in spec.faults)
        if spec.max_sim_time_ms is not None or (spec.faults and spreads):
            return []
        hit = {fault.request for fault in spec.faults}
        place = {request.id: request.index for request in scenario.requests if request.id not in hit}
        steady = (event | {"t_ms": 0.0} for event in events if event["request"] in place)
        return sorted(
            steady, key=lambda e: (place[e["request"]], e["kind"] == "terminal", e.get("pool", ""), e["kind"])
        )
