"""The nodes that `--conformance` adds to pytest's tree."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, cast

import pytest
from syrupy.assertion import SnapshotAssertion

from harness.checks.compare.logs import Standard
from harness.checks.verdict import Verdict, defect_note, shown
from harness.conformance import evidence, layout
from harness.conformance.cases import Cell, common_warnings, load_cells, orphans
from harness.conformance.golden import GoldenExtension, foreign, golden_text, match_golden, write_golden
from harness.conformance.known import BUILT_IN, Known, apply_known, built_in_files, entry_for
from harness.conformance.matrix import PROPERTY, Row
from harness.conformance.own_golden import OwnGolden, folder_beside, system_name
from harness.conformance.places import Place, digest_of
from harness.conformance.promises import tested_claims, unkept_promises
from harness.conformance.result import CaseResult, needs_virtual_clock, try_any_server
from harness.conformance.subject import GOLDEN, REFERENCE, Subject, Trial, prepare
from harness.errors import HarnessError, InputError, MissingTargetError, UnsupportedError
from harness.spec.capabilities import OWN_RULES
from harness.spec.case import Case
from harness.spec.known import load_known
from harness.spec.loading.documents import read_document
from harness.targets import table
from harness.targets.base import HasLockstep, HasSetUp
from harness.util.package_data import built_in
from harness.util.target_names import is_url, target_label

TARGETS = pytest.StashKey[dict[str, Subject]]()
"""By label."""
AGAINST = pytest.StashKey[Subject | str]()
"""Another target, or `offline`, `golden` or `none`."""
KNOWN = pytest.StashKey[Known]()
STANDARD = pytest.StashKey[Standard | None]()
_COLLECTED = pytest.StashKey[set[tuple[str, bytes]]]()


class BuiltInSuite(pytest.Collector):
    """The cases that come with the package. It is collected last, and leaves out those that the user has too."""

    def collect(self) -> Iterator[pytest.Collector]:
        folder = built_in("fixtures")
        for path in sorted(layout.cases_in(folder)):
            if _identity(path) not in self.config.stash.get(_COLLECTED, ()):
                name = f"{BUILT_IN}/{path.relative_to(folder).as_posix()}"
                yield CaseFile.from_parent(self, path=path, name=name, nodeid=name)


def _identity(case: Path) -> tuple[str, bytes]:
    return case.name, case.read_bytes()


def _has_built_in_spec(case: Path, cell: Cell) -> bool:
    """Return whether a case is a built-in one or a copy of it, such as `harness init` of any release writes."""
    namesakes = (path for path in layout.cases_in(built_in("fixtures")) if path.name == case.name)
    return any(read_document(path, Case).data["spec"] == cell.document.data["spec"] for path in namesakes)


class CaseFile(pytest.File):
    """One item for each cell and target."""

    def collect(self) -> Iterator[pytest.Item]:
        try:
            cells = load_cells(as_typed(self.path))
        except InputError as error:
            # An error raised here would stop every other case from running.
            yield MalformedCase.from_parent(self, name="malformed", error=error)
            return
        self.config.stash.setdefault(_COLLECTED, set()).add(_identity(self.path))
        for warning in common_warnings(cells):
            self.warn(pytest.PytestWarning(warning))
        labels = _labels(list(self.config.stash[TARGETS]))
        for cell in cells:
            for target, label in labels.items():
                name = "-".join([*cell.coordinates.values, label])
                yield CellItem.from_parent(self, name=name, callobj=_run_cell, cell=cell, target=target)


def _labels(targets: list[str]) -> dict[str, str]:
    """Give each target, even a URL or a command, a distinct word that `-k` and node ids can hold."""
    words = [re.sub(r"[^\w.-]+", "_", target)[:40] for target in targets]
    return {
        target: word if words.count(word) == 1 else f"{word}_{number}"
        for number, (target, word) in enumerate(zip(targets, words, strict=True), start=1)
    }


# syrupy's fixture works only in a pytest.Function.
def _run_cell(request: pytest.FixtureRequest, snapshot: SnapshotAssertion) -> None:
    request.node.run(snapshot.use_extension(GoldenExtension))


class CellItem(pytest.Function):
    """One cell on one target."""

    def __init__(self, *, cell: Cell, target: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.cell = cell
        self.target = target
        self.subject, against = self.config.stash[TARGETS][target], self.config.stash[AGAINST]
        self._given = self.subject.given
        self._against = against if isinstance(against, str) else against.name
        self._other = None if isinstance(against, str) else against
        self.row = Row(target, cell.engine_type, cell.timing_mode or "-")
        self.user_properties += self.row.properties()
        for name, value in (("cell", cell.id), ("area", cell.id.rpartition("/")[0]), ("description", cell.description)):
            self._note(name, value)
        if rules := self.subject.rule_set or self.config.option.conformance_rules:
            self._note("rules" if rules == cell.rules else "moved_to", rules)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.cell.id} on {self.target}"

    def why_not_for_this_run(self) -> str | None:
        """Say why the cell is left out, if it is about other rules or needs a server."""
        if (wanted := self.config.option.conformance_rules) not in (None, self.cell.rules):
            return f"of other rule sets, as --conformance-rules is {wanted}"
        for side in filter(None, (self.subject, self._other)):
            if side.rules_for(self.cell) is None:
                return f"of other rule sets, as {side.name} follows {side.rule_set or 'rules of its own'}"
            is_server = side.capabilities and "server faults" in side.capabilities.features
            if not is_server and self.cell.scenario.without_server_faults() is not self.cell.scenario:
                return "whose faults need a running vLLM or SGLang"
        return None

    def set_up(self) -> tuple[str, ...]:
        """Return a key by which the cells that can share a started system come together."""
        if not isinstance(target := self.subject.target, HasSetUp):
            return ()
        trial = prepare(self.cell, self.subject, self._against, self._other)
        return () if trial.refusal else (self.target, target.set_up_of(trial.cell.scenario))

    def run(self, snapshot: SnapshotAssertion) -> None:
        evidence.discard(self._folder())
        trial = prepare(self.cell, self.subject, self._against, self._other)
        self._describe(trial)
        subject = self._without_races(self.subject, trial.cell)
        if trial.refusal:
            if trial.cell.needs_virtual_clock and subject.capabilities and subject.capabilities.clock == "real":
                self._note_clock()
            self._settle([], [])
            self._not_observable(trial.refusal)
        result = self._run_and_judge(trial, subject, self._other and self._without_races(self._other, trial.cell))
        result.not_observable = result.not_observable or trial.shortfall
        for name in sorted(result.unseen):
            self._note("needs", f"events: {name}")
        if result.not_observable == needs_virtual_clock(self.cell):
            self._note_clock()
        if version := result.log.header.get("target_version"):
            self._note("target_version", shown(version))
        if subject.has_own_rules:
            self._note("tested", "; ".join(tested_claims(trial.cell, result.log)))
        for defect in result.known_defects:
            self._note("defect", f"{self.target}\n{defect.rule}\n{self.cell.id}\n{defect_note(defect)}")
        if self.target == REFERENCE and trial.against in (REFERENCE, GOLDEN):
            result.judge_replayer()
            self._check_golden(result, snapshot)
        if trial.not_for_it:
            places = ", ".join(place.rstrip(": ") for place in trial.not_for_it)
            result.notes.append(f"Not checked, as they hold only for {self.cell.rules}: {places}")
        self.add_report_section("call", "verdicts", "\n".join(result.notes))
        if result.failures and trial.changes:
            result.failures.append(f"The case was fitted to the limits: {trial.changes}.")
        if result.failures or not result.undecided:
            self._settle(result.broken, result.failures, result)
        if result.not_observable:
            self._note("judged", "in part")
            self._not_observable(result.not_observable)

    def _describe(self, trial: Trial) -> None:
        """Note how the cell is put to the target, for the summary and the report."""
        self._note("against", trial.against)
        self._note("followed", OWN_RULES if self.subject.has_own_rules else trial.cell.rules)
        self._note("expectations", str(len(trial.cell.expectations)))
        if declared := self.subject.capabilities:
            self._note("system", declared.system or self.target)
        for addition in dict.fromkeys(trial.needs):
            self._note("needs", addition)
        if trial.changes:
            self._note("fitted", trial.changes)
        if trial.against != self._against:
            self._note("advice", f"{self.target} has rules of its own, so it was not compared with the replayer.")
        elif trial.cell.rules != self.cell.rules and trial.against == REFERENCE:
            advice = f"{self.target} was compared with the replayer under its own rules, {trial.cell.rules}"
            self._note("advice", f"{advice}, where goldens record {self.cell.rules}.")

    def _note_clock(self) -> None:
        """Only an adapter or a program can gain a virtual clock. On any other target, no addition unlocks the cell."""
        if is_url(self._given) or self._given in table.TARGETS:
            self.user_properties[:] = [entry for entry in self.user_properties if entry[0] != PROPERTY + "needs"]
        else:
            self._note("needs", "clock: virtual")

    def _without_races(self, subject: Subject, cell: Cell) -> Subject:
        if not cell.needs_virtual_clock:
            return subject
        if isinstance(subject.target, HasLockstep) and (in_lockstep := subject.target.in_lockstep(cell.scenario)):
            return replace(subject, target=in_lockstep)
        # A target without a row is still held to the invariants.
        if (info := table.TARGETS.get(subject.given)) and info.clock == "real":
            self._note_clock()
            self._not_observable(needs_virtual_clock(cell))
        return subject

    def _run_and_judge(self, trial: Trial, subject: Subject, other: Subject | None) -> CaseResult:
        cell, with_replayer, standard = trial.cell, trial.against == REFERENCE, self.config.stash[STANDARD]
        if self.config.option.update_snapshots and self.target == REFERENCE:
            standard = None  # A golden has times, so they must be right.
        try:
            # A user's own case describes their server. One of ours cannot.
            if is_url(self.target) and not subject.capabilities and _has_built_in_spec(self.path, cell):
                result = try_any_server(cell, self.target, subject, standard, with_replayer=with_replayer)
            else:
                result = CaseResult(cell, self.target, subject.run(cell.scenario))
                result.judge(standard, with_replayer=with_replayer)
            for place in unkept_promises(subject.capabilities, result.log, cell.scenario):
                result.failures.append(f"[{place.rule}] {self.target}: {place.message}")
                result.broken.append(place)
            if trial.against == GOLDEN and self.target != REFERENCE:
                self._check_own_golden(result, subject)
        except UnsupportedError as error:
            if subject.capabilities and not subject.capabilities.may_refuse:
                message = f"the case needs nothing that {self.target} does not declare, but {error}"
                advice = "Declare less, or `may_refuse: true` for a limit that capabilities cannot state."
                self._settle([Place("capability", message)], [f"[capability] {message}", advice])
            self._settle([], [])
            # A server was never asked: the refusal is ours.
            self._not_observable(str(error) if is_url(self.target) else f"{self.target} refuses it: {error}")
        except MissingTargetError as error:
            self._missing(self.target, error)
        except HarnessError as error:
            if not any(e.is_about(self._given) and e.lists(self.cell.id) for e in self.config.stash[KNOWN].values()):
                self._note("judged", "no")
            self._settle([Place("target-error", str(error))], [f"[target-error] {self.target} could not run: {error}"])
        if other:
            self._compare_with(other, result, standard)
        return result

    def _compare_with(self, other: Subject, result: CaseResult, standard: Standard | None) -> None:
        try:
            result.judge_against(other.name, other.run(result.cell.scenario), standard)
        except UnsupportedError as error:
            result.not_observable = f"{other.name} refuses it: {error}"
        except MissingTargetError as error:
            self._missing(other.name, error)
        except HarnessError as error:
            self._note("judged", "in part")
            self._fail(*result.failures, f"The reference, {other.name}, could not run: {error}")

    def _missing(self, name: str, error: MissingTargetError) -> NoReturn:
        self.session.shouldfail = f"{name} is not available"
        self._note("judged", "no")
        self._fail(f"{name} could not run: {error}")

    def _check_own_golden(self, result: CaseResult, subject: Subject) -> None:
        ours, system = layout.locate(self.path)[0], system_name(subject)
        folder, name = folder_beside(ours, system), self.cell.golden.relative_to(ours)
        if self.getparent(BuiltInSuite):
            home = self.config.inipath.parent if self.config.inipath else self.config.invocation_params.dir
            folder, name = folder_beside(home / layout.GOLDEN, system), BUILT_IN / name
        golden = OwnGolden(as_typed(folder / name), as_typed(folder), system, result.cell.scenario)
        option, exists = self.config.option, os.path.lexists(golden.file)
        writes = option.update_snapshots or (option.update_new_snapshots_only and not exists)
        if result.failures and (writes or not exists):
            result.failures += [f"{golden.file} was not written, because the log is wrong."] * bool(writes)
            return
        if writes:
            second = CaseResult(result.cell, self.target, subject.run(golden.scenario))
            second.judge(with_replayer=False)
            if second.failures:
                result.log, result.broken = second.log, second.broken
                result.failures = [*second.failures, f"{golden.file} was not written, because a second run is wrong."]
                return
            outcome = golden.update(result.log, second.log)
        else:
            outcome = golden.check(result.log, f"To accept this log: {self._command('--snapshot-update')}")
        if outcome.failure:
            result.fail(GOLDEN, outcome.failure)
            result.reference, result.reference_name = outcome.expected, GOLDEN
        for key, text in (("golden", outcome.news), ("advice", outcome.advice)):
            if text:
                self._note(key, text)

    def _settle(self, broken: Sequence[Place], report: Sequence[str], result: CaseResult | None = None) -> None:
        """Returns only if nothing is broken and nothing should be."""
        digest = digest_of(result.log) if result and broken else None
        matched = apply_known(broken, self.config.stash[KNOWN], self._given, self.cell.id, digest)
        advice = "Its findings or its log have changed." if matched.unaccepted else "Take it out of the entry."
        remarks = [f"{at} lists {self.cell.id}, which no longer fails in that way. {advice}" for at in matched.outdated]
        # A golden is accepted by writing it.
        offers = broken and self.target != REFERENCE and all(place.rule != GOLDEN for place in broken)
        entry = entry_for(broken, self._given, self.cell.id, digest) if offers else None
        if matched.unaccepted:
            rules = ", ".join(dict.fromkeys(place.rule for place in matched.unaccepted))
            remarks.append(f"Cell {self.cell.id} breaks{', besides what is known' * bool(matched.accepted)}: {rules}")
            if matched.accepted:
                # A report shows only the first place of each rule, which may be the known one.
                remarks.append(Verdict([matched.unaccepted[0].finding()], scope="not known").render().strip())
            if explanations := self._known_to_us(broken, digest, matched.unaccepted):
                remarks += explanations
            elif entry:
                remarks.append(f"To accept all this and no more, put under `divergences` in a known file:\n{entry}")
        if remarks:
            self._fail(*report, *remarks, *([self._keep(result, *report, *remarks)] if result and report else []))
        if matched.accepted:
            self.add_report_section("call", "known failures", "\n\n".join(report))
            for place, accepting in matched.accepted.items():
                self._note("known", f"{place}: {accepting.reason.strip()}")
            pytest.xfail(f"known: {', '.join(matched.accepted)}")

    def _folder(self) -> Path:
        root = self.config.invocation_params.dir / (self.config.option.conformance_failures or evidence.DEFAULT_FOLDER)
        return Path(root, evidence.folder_name(self.nodeid.partition("::")[0] or self.path.name, self.name))

    def _keep(self, result: CaseResult, *report: str) -> str:
        """Save the evidence, and say where."""
        folder = self._folder()
        try:
            evidence.keep(result, "\n\n".join([*report, f"Reproduce: {self._command()}"]), folder)
        except InputError as error:
            return f"The logs could not be kept: {error}"
        self._note("evidence", str(folder))
        return f"Log: {as_typed(folder / evidence.ACTUAL)}\nPage: {as_typed(folder / evidence.PAGE)}"

    def _known_to_us(self, broken: Sequence[Place], digest: str | None, unaccepted: Sequence[Place]) -> list[str]:
        """Explain a failure from the built-in known divergences, even if the run does not accept them."""
        ours = {place: entry for path in built_in_files() for place, entry in load_known(path).items()}
        matched = apply_known(broken, ours, self._given, self.cell.id, digest)
        entries = [] if any(place in matched.unaccepted for place in unaccepted) else list(matched.accepted.values())
        if entries:
            self._note("advice", f"To accept the known faults of {self.target}: --conformance-known={BUILT_IN}")
        return [f"A known fault of {self.target}: {entry.reason.strip()}" for entry in entries]

    def _note(self, name: str, value: str) -> None:
        self.user_properties.append((PROPERTY + name, value))

    def _check_golden(self, result: CaseResult, snapshot: SnapshotAssertion) -> None:
        golden, text = as_typed(self.cell.golden), golden_text(result.log)
        if refusal := foreign(golden, REFERENCE):
            result.fail("golden", refusal)
            return
        match = match_golden(golden, text)
        mismatch, added = match.mismatch, match.additions
        cast(GoldenExtension, snapshot.extension).stored = match.stored
        if result.failures:
            # syrupy would write whatever it is shown, so it never sees a wrong log.
            if mismatch and (snapshot.update_snapshots or snapshot.update_new_snapshots_only):
                result.failures.append(f"{golden} was not written, because the log is wrong.")
            elif mismatch:
                result.fail("golden", mismatch)
        elif not mismatch and match.stored != text and not snapshot.update_snapshots:
            # It matches, though not as text, which is how syrupy compares.
            if added:
                self._note("advice", f"Not compared, until --snapshot-update adds it to a golden: {', '.join(added)}")
        elif snapshot != text:
            accept = f"To accept this log: {self._command('--snapshot-update')}"
            result.fail("golden", str(snapshot.executions[0].exception or f"{mismatch or golden}\n\n{accept}"))
        elif snapshot.executions[0].created or snapshot.executions[0].updated:
            try:
                write_golden(golden, text)
            except InputError as error:
                self._fail(str(error))
            if mismatch:
                self._note(
                    "golden", f"updated {mismatch.splitlines()[0]}" if match.stored is not None else f"wrote {golden}"
                )
            elif added:
                self._note("golden", f"updated {golden}: added {', '.join(added)}")

    def _command(self, *flags: str) -> str:
        words = ["pytest", "--conformance", f"--conformance-target={target_label(self._given)}", *flags]
        if self._against != REFERENCE:
            words.append(f"--conformance-against={target_label(self._other.given) if self._other else self._against}")
        if file := self.config.option.conformance_capabilities:
            words.append(f"--conformance-capabilities={file}")
        if python := self.config.option.conformance_target_python:
            words.append(f"--conformance-target-python={python}")
        if timeout_s := self.config.option.conformance_timeout:
            words.append(f"--conformance-timeout={timeout_s:g}")
        for setting in ("level", "relative-tolerance", "absolute-tolerance-ms"):
            if (value := self.config.getoption(f"--conformance-{setting}")) is not None:
                words.append(f"--conformance-{setting}={value}")
        words += [f"--conformance-known={file}" for file in self.config.option.conformance_known or ()]
        name = "-".join([*self.cell.coordinates.values, *_labels([target_label(self._given)]).values()])
        if self.getparent(BuiltInSuite):
            # Its path may lie outside the user's repository, where pytest would not find their settings.
            return shlex.join([*words, "--conformance-builtin", "-k", f"{self.nodeid.partition('::')[0]} and {name}"])
        return shlex.join([*words, f"{as_typed(self.path)}::{name}"])

    def _fail(self, *paragraphs: str) -> NoReturn:
        self._note("reproduce", self._command())
        raise _failure(*paragraphs, f"Reproduce: {self._command()}") from None

    def _not_observable(self, reason: str) -> NoReturn:
        self._note("not_observable", reason)
        raise pytest.skip.Exception(reason, _use_item_location=True)


class _Check(pytest.Item):
    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.nodeid


class MalformedCase(_Check):
    def __init__(self, *, error: InputError, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._error = error

    def runtest(self) -> None:
        raise _failure(str(self._error))


class NoOrphans(_Check):
    """Stands in a golden folder."""

    def runtest(self) -> None:
        if unwanted := [as_typed(path) for path in orphans(self.path)]:
            heading = "No case has these goldens. Bring the case back, or delete them:"
            raise _failure("\n".join([heading, f"rm -- {shlex.join(unwanted)}"]))


def _failure(*paragraphs: str) -> BaseException:
    return pytest.fail.Exception("\n\n".join(paragraphs), pytrace=False)


def as_typed(path: Path) -> str:
    """Return a path relative to the working folder, if it lies under it."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
