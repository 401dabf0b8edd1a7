"""The search: a survey of what the target supports, then batches of specs that depend only on a plan and a number."""

import re
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, islice

from harness.checks.verdict import defect_note
from harness.conformance.subject import REFERENCE
from harness.errors import TargetError, UnsupportedError
from harness.process.pool import Pool
from harness.spec.capabilities import OWN_RULES
from harness.targets.base import capabilities_of
from harness.targets.command import CommandTarget
from harness.targets.registry import find_target, own_rules
from harness.testing.generating import (
    FEATURES,
    RACY,
    Cluster,
    Draw,
    SearchSpace,
    can_have,
    clusters_of,
    draw,
    plainest,
    samples,
)
from harness.tools.hunt.known import KnownEntry, filter_known, narrowed
from harness.tools.hunt.oracle import (
    CRASH,
    Comparison,
    Failure,
    Oracle,
    OutOfTime,
    findings_in,
    open_oracle,
    require_time,
    until,
)
from harness.tools.hunt.servers import ServerSpace
from harness.util.target_names import is_url
from harness.workload.scenario import load_scenario

BATCH = 32
_TRIES = 3
_QUEUED_PER_SLOT, _LAST_ANSWER_S = 2, 0.3
_LEAST_PATIENCE_S, _PATIENCE_FACTOR = 5, 4
_COVERED = {"preempted": "preemption", "kv_removed": "eviction", "queued": "a router's queue"}


@dataclass(frozen=True, slots=True)
class Plan:
    """All that a batch needs."""

    comparison: Comparison
    seed: int
    known_entries: tuple[KnownEntry, ...] = ()
    scope: SearchSpace = field(default_factory=SearchSpace)
    rules: str | None = None
    """The rule set that the user named."""
    servers: ServerSpace | None = None
    """If the target is a running vLLM or SGLang, it stands for the scope."""

    @property
    def clusters(self) -> tuple[Cluster, ...]:
        """The clusters that the survey tries."""
        comparison = self.comparison
        own = own_rules(comparison.against, comparison.target, python=comparison.options.python)
        return clusters_of(self.rules or next(iter(own.values()), None))


@dataclass(slots=True)
class Tally:
    """What came of some specs. The counters count specs."""

    judged: int = 0
    """Those that passed."""
    excused: int = 0
    """Those in which all that was wrong is known."""
    requests: int = 0
    features: Counter[str] = field(default_factory=Counter)
    coverage: Counter[str] = field(default_factory=Counter)
    held: set[str] = field(default_factory=set)
    not_observable: set[str] = field(default_factory=set)
    refusals: Counter[str] = field(default_factory=Counter)
    known: Counter[str] = field(default_factory=Counter)
    defects: dict[str, str] = field(default_factory=dict)
    """By rule, the first sight of each defect that the rule set copies from its engine."""
    no_verdict: int = 0
    unsupported: list[str] = field(default_factory=list)
    failure: Failure | None = None
    out_of_time: bool = False
    pooled: bool = field(default=False, compare=False)
    """Whether the failure came from a pool."""

    @property
    def is_final(self) -> bool:
        return self.out_of_time or self.failure is not None

    def add(self, later: "Tally") -> None:
        self.judged += later.judged
        self.excused += later.excused
        self.requests += later.requests
        self.features += later.features
        self.coverage += later.coverage
        self.held |= later.held
        self.not_observable |= later.not_observable
        self.refusals += later.refusals
        self.known += later.known
        self.defects = later.defects | self.defects
        self.no_verdict += later.no_verdict
        self.failure = later.failure
        self.out_of_time |= later.out_of_time


def search(
    plan: Plan, deadline: float, *, batches: int | None = None, pool: Pool | None = None, on_any_clock: bool = False
) -> tuple[Plan, Tally]:
    """Search until the first failure. Gives the plan as the survey completed it, and what was found.

    A pool runs several batches at once. They are counted in their order, so the result is the same. Runs on a real
    clock would slow each other down, so they use the pool only with `on_any_clock`.
    """
    if pool is not None:
        for _ in range(pool.slots):
            pool.submit(_warm_up)
    survey = _Survey(plan, deadline)
    plan, tally = survey.run(), survey.tally
    if tally.is_final or not plan.scope.clusters:
        return plan, tally
    numbers = islice(count(), batches)
    if pool is not None and (on_any_clock or not plan.scope.real_clock):
        _spread(plan, deadline, numbers, pool, tally)
        return plan, tally
    for number in numbers:
        tally.add(run_batch(plan, number, deadline))
        if tally.is_final:
            break
    return plan, tally


def _warm_up() -> None:
    """To call this, a pool's process must start and import the search. It can do so during the survey."""


def _spread(plan: Plan, deadline: float, numbers: Iterator[int], pool: Pool, tally: Tally) -> None:
    running: deque[Future[Tally]] = deque()
    while not tally.failure:
        room = 0 if tally.out_of_time else pool.slots * _QUEUED_PER_SLOT - len(running)
        running += [pool.submit(run_batch, plan, number, deadline) for number in islice(numbers, room)]
        if not running:
            return
        try:
            # A batch stops itself at the deadline, unless its machine hangs or has another time of day.
            result = running.popleft().result(deadline + _LAST_ANSWER_S - time.time())
        except TimeoutError:
            result = Tally(out_of_time=True)
        tally.add(result)
    tally.pooled = True


def confirm_crash(failure: Failure, oracle: Oracle, deadline: float) -> None:
    """Repeat a pooled crash here: a file missing on another machine, or a parallel run, is no fault of the spec."""
    if failure.finding.rule != CRASH:
        return
    with suppress(OutOfTime), until(deadline):
        if not findings_in(oracle.judge(load_scenario(failure.spec))):
            advice = "The same spec passes here, run alone. Check the target on each machine, or hunt with --jobs 1."
            raise TargetError("\n".join([failure.finding.message, *failure.finding.context, advice]))


def run_batch(plan: Plan, number: int, deadline: float) -> Tally:
    tally = Tally()
    try:
        with until(deadline), open_oracle(plan.comparison) as oracle:
            for index in range(number * BATCH, (number + 1) * BATCH):
                require_time(deadline)
                drawn = plan.servers.draw(plan.seed, index) if plan.servers else draw(plan.seed, index, plan.scope)
                _examine(drawn, oracle, plan.known_entries, tally)
                if tally.failure:
                    break
    except OutOfTime:
        tally.out_of_time = True
    return tally


def _examine(drawn: Draw, oracle: Oracle, known_entries: Sequence[KnownEntry], tally: Tally) -> bool:
    """Run one spec, and count it. False if the target refuses it."""
    scenario = load_scenario(drawn.spec)
    try:
        verdict = oracle.judge(scenario)
    except UnsupportedError as refusal:
        tally.refusals[re.sub(r"(?<![\w.-])r?\d[\d,]*\b", "N", str(refusal))] += 1
        return False
    findings, places = filter_known(verdict, scenario, oracle, known_entries)
    if findings:
        tally.failure = oracle.failure(drawn.spec, verdict, findings)
    elif places:
        tally.excused += 1
        tally.known.update(places)
    elif not verdict.ok:
        tally.no_verdict += 1
    else:
        events = oracle.log.events if oracle.log else ()
        tally.coverage.update({_COVERED[event["kind"]] for event in events if event["kind"] in _COVERED})
        tally.coverage.update({f"a `{event['fault']}` fault" for event in events if event.get("fault")})
        tally.coverage.update({"prefix reuse" for event in events if event.get("reused_input_tokens")})
        tally.coverage.update({"a rejection" for event in events if event.get("status") == "rejected"})
        tally.defects = {defect.rule: defect_note(defect) for defect in verdict.known_defects} | tally.defects
        tally.features.update(drawn.features)
        tally.held.update(verdict.passed)
        tally.not_observable.update(verdict.not_observable)
        tally.requests += len(scenario.requests)
        tally.judged += 1
    return True


class _Survey:
    """Tries each cluster and each feature by itself. These specs are judged like any other."""

    def __init__(self, plan: Plan, deadline: float) -> None:
        self._plan, self._deadline = plan, deadline
        self.tally = Tally()

    def run(self) -> Plan:
        try:
            with until(self._deadline):
                self._entries()
                self._clusters()
                if not self._plan.servers:
                    self._features()
        except OutOfTime:
            self.tally.out_of_time = True
        return self._plan

    def _entries(self) -> None:
        if any(known.specs for known in self._plan.known_entries):
            with open_oracle(self._plan.comparison) as oracle:
                self._plan = replace(
                    self._plan, known_entries=tuple(narrowed(known, oracle) for known in self._plan.known_entries)
                )

    def _clusters(self) -> None:
        comparison, server = self._plan.comparison, is_url(self._plan.comparison.target)
        supported, slowest_s = [], 0.0
        # The replayer runs anything, so it is the other side that limits the specs.
        name = comparison.against if comparison.target == REFERENCE else comparison.target
        capabilities = capabilities_of(target := find_target(name, comparison.options), comparison.options)
        if capabilities and "server faults" in capabilities.features:
            servers = ServerSpace.of(target, capabilities, self._plan.clusters)
            self._plan = replace(self._plan, servers=servers, scope=SearchSpace(servers.clusters, real_clock=True))
            return
        if capabilities:
            comparison = replace(comparison, alone=capabilities if capabilities.rules == OWN_RULES else None)
            self._plan = replace(self._plan, rules=self._plan.rules or capabilities.rule_set)
        with open_oracle(comparison) as oracle:
            for cluster in self._plan.clusters[: 1 if server else None]:
                started = time.monotonic()
                if self._takes(str(cluster), iter([plainest(cluster, capabilities)]), oracle):
                    supported.append(cluster)
                slowest_s = max(slowest_s, time.monotonic() - started)
                if failure := self.tally.failure:
                    if failure.finding.rule == CRASH and len(supported) == 1:
                        # It has run nothing at all, so the fault is hardly in the spec.
                        raise TargetError("\n".join([failure.finding.message, *failure.finding.context]))
                    break
        # By its own rule a program may hang for a minute, which would be the whole hunt.
        if comparison.options.timeout_s is None and isinstance(
            find_target(comparison.target, comparison.options), CommandTarget
        ):
            patience_s = float(round(_LEAST_PATIENCE_S * (1 + oracle.real_clock) + _PATIENCE_FACTOR * slowest_s))
            comparison = replace(comparison, options=replace(comparison.options, timeout_s=patience_s))
        self._plan = replace(
            self._plan,
            comparison=comparison,
            scope=SearchSpace(tuple(supported), (), oracle.real_clock, server, capabilities),
        )

    def _features(self) -> None:
        plan, scope = self._plan, self._plan.scope
        supported = []
        with open_oracle(plan.comparison) as oracle:
            for feature in ("sessions",) if scope.fixed_set_up else FEATURES:
                cluster = next((cluster for cluster in scope.clusters if can_have(cluster, feature)), None)
                if self.tally.failure or cluster is None or (scope.real_clock and feature in RACY):
                    continue
                if self._takes(feature, islice(samples(plan.seed, cluster, feature, scope), _TRIES), oracle):
                    supported.append(feature)
        self._plan = replace(plan, scope=replace(scope, features=tuple(supported)))

    def _takes(self, name: str, draws: Iterator[Draw], oracle: Oracle) -> bool:
        for drawn in draws:
            require_time(self._deadline)
            if _examine(drawn, oracle, self._plan.known_entries, self.tally):
                return True
        self.tally.unsupported.append(name)
        return False
