"""The Python API: what the commands do, as functions."""

import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

from harness.errors import InputError, UnsupportedError
from harness.events.log import EventLog
from harness.replayer.loop import Progress
from harness.replayer.run import offline_log, simulate
from harness.report.result import Result
from harness.report.rows import Row, json_lines, rows
from harness.report.summary import summarize
from harness.report.terminal import render
from harness.routing.load_tracker import PrefillLoadEstimator
from harness.routing.placement import PolicyFactory
from harness.routing.policies import Policies
from harness.rule_sets import EngineType, find_rules, system_of
from harness.scaling.policy import ScalingPolicy
from harness.spec.case_names import is_case
from harness.spec.engine import TimingMode
from harness.targets.base import TargetOptions
from harness.targets.registry import find_target, own_rules
from harness.util.target_names import is_url, target_label
from harness.version import __version__
from harness.workload.request import Scenario
from harness.workload.scenario import load_scenario, load_with_flags

if TYPE_CHECKING:
    from harness.checks.compare.logs import Standard
    from harness.checks.handoff_summary import HandoffReport
    from harness.checks.verdict import Verdict
    from harness.tools.artifacts.format import Visibility
    from harness.tools.artifacts.run import WorkerArtifacts

Input = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Any] | None
Log = EventLog | str | os.PathLike[str]
Level = Literal["exact", "causal", "timing"]


class Replay:
    """A finished run. `str()` gives the summary as `harness replay` prints it."""

    def __init__(self, result: Result, target: str) -> None:
        self._result = result
        self._target = target_label(target)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `--report-json` writes."""
        log = self._result.log
        version = log.header.get("target_version") if log else __version__
        # The spec did not set a server up, so its rules say nothing of what ran there.
        rules = self._result.scenario.spec.pools[0].rank.rule_set.name if self._result.worker_seconds else None
        identity = {"target": self._target, "target_version": version, "rules": rules}
        eviction = None if self._result.prefill_tokens is None else "lru"
        return {**summarize(self._result), "kv_eviction_policy": eviction, **identity}

    def rows(self) -> Iterator[Row]:
        """What `--report-jsonl` writes: one row for each request that ended, unless the spec asks for no records."""
        spec = self._result.scenario.spec
        return rows(self._result) if spec.record_per_request or spec.capture.per_request else iter(())

    @property
    def lifecycle_operations(self) -> list[dict[str, Any]]:
        """The batches of worker transitions of an offline run with scaling, in Dynamo's form."""
        return self._result.lifecycle_operations

    @cached_property
    def log(self) -> EventLog:
        """The normalized event log. An offline run keeps none unless asked, and repeats itself to make it."""
        from harness.events.normalize import normalize

        return normalize(self._result.log or offline_log(self._result.scenario))

    @property
    def placement_state(self) -> dict[str, dict[str, Any]]:
        """By pool, its policy's snapshot when an offline run ended. Set a time limit to see an earlier moment."""
        return self._result.placement_state

    @property
    def warnings(self) -> list[str]:
        """About the input, deadlocks that the run had to break, and known defects of its rule set that it met."""
        return [*self._result.scenario.warnings, *self._result.warnings, *self._known_defects]

    @cached_property
    def _known_defects(self) -> list[str]:
        result = self._result
        # Each follows a fault or ends a request, so most runs need no log.
        if not result.scenario.spec.faults and not self.summary["failed_requests"]:
            return []
        from harness.checks.invariants import known_defects
        from harness.checks.verdict import defect_note

        log = result.log or offline_log(result.scenario.capturing(tokens=False, blocks=False))
        return [defect_note(defect) for defect in known_defects(log)]

    def __str__(self) -> str:
        return render(self._result, self.summary)


def row_lines(finished: Replay) -> Iterator[bytes]:
    """Yield the text of `--report-jsonl`, in pieces."""
    return json_lines(finished._result)


def load(
    source: Input,
    flags: Mapping[str, Any],
    *targets: str,
    objects: Collection[str] = (),
    options: TargetOptions | None = None,
    standard: "Standard | None" = None,
) -> Scenario:
    """Load a scenario for these targets. Two of them will be compared, and held to `standard`.

    If neither the spec nor a flag names a rule set, it takes a target's own, or else that of a case's goldens.
    A server at a URL fills in the settings that it shows.
    """
    rules = own = own_rules(*targets, python=options.python if options else None)
    path = source[0] if isinstance(source, list | tuple) and len(source) == 1 else source
    if not rules and isinstance(path, str | os.PathLike) and is_case(os.fspath(path)):
        from harness.conformance.cases import golden_rules

        rules = golden_rules(path)
    if not (urls := list(filter(is_url, targets))):
        return _noting_version(load_with_flags(source, flags, objects=objects, default_rules=rules), own)
    from harness.targets.http.target import HttpTarget

    needs = ["cache", "batches"][: (len(targets) > 1) + (standard not in (None, "exact", "causal"))]
    # Two servers may differ, and then neither speaks for the other.
    describe = partial(HttpTarget(urls[0], options).describe, needs) if len(set(urls)) == 1 else None
    return load_with_flags(source, flags, objects=objects, default_rules=rules, describe=describe).ignoring_eos()


def _noting_version(scenario: Scenario, own: Mapping[EngineType, str]) -> Scenario:
    """Warn if the spec names the rules of another version of the target's system than the one that is installed."""
    named = scenario.spec.pools[0].rank.rule_set
    if (found := own.get(named.engine_type, named.name)) == named.name or system_of(found) != system_of(named.name):
        return scenario
    warning = f"the installed version follows {found}, and will differ from {named.name}; add --rules {found}"
    return replace(scenario, warnings=(*scenario.warnings, warning))


def run(scenario: Scenario, target: str, options: TargetOptions, *, progress: Progress | None = None) -> Replay:
    """Run a loaded scenario."""
    if target == "offline":
        return Replay(simulate(scenario, progress=progress), target)
    from harness.report.from_log import result_from_log

    # The inter-token figures of other targets can come only from their logs.
    scenario = scenario.capturing(tokens=True)
    started = time.perf_counter()
    events = find_target(target, options).run(scenario)
    return Replay(result_from_log(scenario, events, (time.perf_counter() - started) * 1000), target)


def replay(
    source: Input = None,
    *,
    target: str = "offline",
    target_python: str | None = None,
    target_timeout: float | None = None,
    placement: PolicyFactory | None = None,
    prefill_load_estimator: PrefillLoadEstimator | None = None,
    scaling_policy: ScalingPolicy | None = None,
    **flags: Any,
) -> Replay:
    """Run a spec (a file or a mapping) or a trace. `flags` are those of `harness replay`, with underscores.

    `placement` and `scaling_policy` replace the policies that the spec names. They and the estimator need `offline`.
    """
    given = {"placement": placement, "prefill_load_estimator": prefill_load_estimator, "scaling_policy": scaling_policy}
    objects = [name for name, value in given.items() if value is not None]
    if not objects:
        options = TargetOptions(target_python, target_timeout)
        return run(load(source, flags, target, options=options), target, options)
    if target != "offline":
        target = target_label(target)
        raise UnsupportedError(f"{target} takes only what a spec can hold; `{objects[0]}` needs the offline target")
    if prefill_load_estimator is not None and not callable(prefill_load_estimator):
        raise InputError("`prefill_load_estimator` must be a function from tokens and cached tokens to milliseconds")
    policies = Policies(placement, prefill_load_estimator, scaling=scaling_policy)
    # These objects may keep state, so the run cannot be repeated to make its log.
    return Replay(simulate(load(source, flags, objects=objects), policies, log=True), target)


def worker_artifacts(source: Input, *, visibility: "Visibility" = "native", **flags: Any) -> "WorkerArtifacts":
    """Run on one worker, and record its requests, output signals and KV events, with Dynamo's block hashes."""
    from harness.tools.artifacts.run import record

    return record(load(source, flags), visibility)


def compare(
    source: Input = None,
    *,
    against: str,
    target: str | None = None,
    level: Level | None = None,
    relative_tolerance: float | None = None,
    absolute_tolerance_ms: float | None = None,
    target_python: str | None = None,
    target_timeout: float | None = None,
    **flags: Any,
) -> "Verdict":
    """Run on two targets, check both logs against the invariants, and compare them.

    `target` defaults to `offline`, unless that would compare it with itself.
    The level defaults to `exact` if both have a virtual clock, and to `causal` otherwise. A tolerance implies `timing`.
    """
    from harness.checks.compare.logs import standard_of
    from harness.comparison import compare_on, default_target

    standard = standard_of(level, relative_tolerance, absolute_tolerance_ms)
    options = TargetOptions(target_python, target_timeout)
    target = target or default_target(against)
    scenario = load(source, flags, against, target, options=options, standard=standard)
    return compare_on(scenario, target, against, standard, options)


def handoff_summary(
    engine_type: EngineType,
    timing_mode: TimingMode,
    *,
    rules: str | None = None,
    target: str = "offline",
    target_python: str | None = None,
    target_timeout: float | None = None,
) -> "HandoffReport":
    """Run the handoff fixture, and judge its normalized summary and its log.

    A target with a real clock and a coordinator runs it twice, with each side first at the rendezvous.
    """
    from harness.checks.handoff_summary import fixture, judge_handoff

    rules = rules or own_rules(target, python=target_python).get(engine_type)
    try:
        row = find_rules(engine_type, rules)
    except LookupError as error:
        raise InputError(str(error)) from None
    if row.handoff is None:
        raise UnsupportedError(f"{engine_type} has no handoff under {row.name}, so it cannot be disaggregated")
    found = find_target(target, TargetOptions(target_python, target_timeout))

    def scenario(first: str) -> Scenario:
        return load_scenario(fixture(engine_type, timing_mode, None if row.polls else first, row), rules=rules)

    log, target = found.run(scenario("source")), target_label(target)
    runs, left_out = {target: log}, []
    if log.header.get("clock") == "real" and not row.polls:
        runs = {f"{target} (source early)": log}
        try:
            runs[f"{target} (destination early)"] = found.run(scenario("destination"))
        except UnsupportedError as error:
            left_out.append(f"the run with the destination early: {error}")
    report = judge_handoff(runs, offline_log(scenario("source")))
    return replace(report, verdict=replace(report.verdict, not_compared=left_out))


def check(log: Log) -> "Verdict":
    """Check a log, or the file of one, against the invariants."""
    from harness.checks.alone import check_alone
    from harness.checks.history import history_of

    return check_alone(history_of(_read(log)))


def diff(
    expected: Log,
    actual: Log,
    *,
    level: Level | None = None,
    relative_tolerance: float | None = None,
    absolute_tolerance_ms: float | None = None,
) -> "Verdict":
    """Compare two logs, or the files of them, and check each against the invariants."""
    from harness.checks.compare.logs import default_level, judge_stored, standard_of

    standard = standard_of(level, relative_tolerance, absolute_tolerance_ms)
    first = _read(expected)
    second = _read(actual, like=first)
    return judge_stored(first, second, standard or default_level(first, second), names=("expected", "actual"))


def _read(log: Log, like: EventLog | None = None) -> EventLog:
    from harness.events.files import open_log, validated

    return validated(log) if isinstance(log, EventLog) else open_log(log, like)
