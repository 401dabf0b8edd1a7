"""Shrinking a failure by delta debugging: fewer requests, fewer settings, then smaller numbers.

A smaller spec is kept only if it fails for the same reason.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import chain, combinations, takewhile
from typing import Any, TypeVar

from harness.checks.verdict import Finding
from harness.errors import InputError
from harness.events.log import EventLog
from harness.replayer.run import offline_log
from harness.spec.messages import FieldPath
from harness.testing.editing import DROP, Json, changed, fields, trimmed, value_at, with_requests
from harness.testing.faults import rules_of
from harness.tools.hunt.documents import document_of
from harness.tools.hunt.known import KnownEntry, filter_known
from harness.tools.hunt.oracle import CRASH, Failure, Oracle, abnormal_outcomes, first_abnormal, require_time, until
from harness.workload.request import Scenario
from harness.workload.scenario import load_scenario

T = TypeVar("T")

_FEW = 16
# Without these a spec is invalid, or about another engine.
_KEPT = {
    "topology", "kind", "workers", "prefill", "decode", "initial_workers", "engine", "rank", "backend", "provider",
    "requests", "id", "arrival_time_ms", "input_tokens", "output_tokens", "request_id", "request", "state", "message",
    "after", "rules", "pool", "steps", "at_ms", "type", "prefill_ms", "decode_ms",
}  # fmt: skip
# Their defaults are large, and would keep the prompts long.
_UNITS = ("block_size", "trace_block_size")
_LEAST = {
    "initial_workers": 1, "dp_size": 1, "target_prefill": 1, "target_decode": 1, "output_tokens": 1, "input_tokens": 1,
    "arrival_time_ms": 0, "delay_ms": 0, "at_ms": 0, "num_gpu_blocks": 1, "max_num_seqs": 1, "max_in_flight": 1,
    "max_num_batched_tokens": 1, "max_model_len": 1, "max_sim_time_ms": 0, "max_tokens": 1,
    "num_reserved_decode_tokens": 0,
}  # fmt: skip
# Than a real engine's defaults. A case that names its timing also keeps its golden when the default's figures change.
_EASIER_TO_READ = {"async_scheduling": False, "timing_model": {"type": "fixed", "prefill_ms": 10, "decode_ms": 2}}
_DROPPED_TOGETHER = (
    ("play_id", "dependencies"), ("session_id", "turn_index"), ("metadata",), ("hash_ids",), ("max_tokens",),
    ("ignore_eos",),
)  # fmt: skip
_SPECULATION, _MOST_DRAFTS = ("aic_nextn", "aic_nextn_accept_rates"), 5
_SIZES = (
    "input_tokens",
    "output_tokens",
    "max_tokens",
    "num_gpu_blocks",
    "max_model_len",
    "num_reserved_decode_tokens",
)


class Reducer:
    """Makes `spec` smaller for as long as `holds` is true of it. `spec` is the best so far at every moment."""

    def __init__(self, spec: Json, holds: Callable[[Json], bool]) -> None:
        self.spec, self._holds = spec, holds
        self._tried: set[bytes] = set()

    def attempt(self, candidate: Json) -> bool:
        candidate = trimmed(candidate)
        if candidate == self.spec or not candidate["requests"]:
            return False
        key = blake2b(json.dumps(candidate, sort_keys=True, default=list).encode()).digest()
        if key in self._tried:
            return False
        self._tried.add(key)
        if holds := self._holds(candidate):
            self.spec = candidate
        return holds

    def run(self) -> None:
        # Many requests are often needed only to fill a cache, so try smaller caches before single requests.
        while len(self.spec["requests"]) > _FEW:
            before = self.spec
            self._drop_requests(finest=len(self.spec["requests"]) // 8)
            self._halve("initial_workers")
            self._halve("num_gpu_blocks")
            if self.spec is before:
                break
        while True:
            before = self.spec
            self._drop_requests()
            self._drop_entries()
            self._simplify_cluster()
            self._drop_keys()
            self._halve(*_SIZES)
            self._shed_blocks()
            self._lower_numbers()
            if self.spec is before:
                any(map(self.attempt, self._smaller_clusters()))
            if self.spec is before:
                self._tidy()
            if self.spec is before:
                return

    def _drop(self, items: Sequence[T], keeping: Callable[[list[T]], Json], finest: int = 1) -> None:
        """Leave out all the items, then halves, quarters and so on, the last ones first."""
        kept, size = list(items), len(items)
        while kept and size >= finest:
            for end in range(len(kept), 0, -size):
                fewer = kept[: max(end - size, 0)] + kept[end:]
                if self.attempt(keeping(fewer)):
                    kept = fewer
            size = min(-(-size // 2), len(kept)) if size > 1 else 0

    def _drop_requests(self, finest: int = 1) -> None:
        spec = self.spec
        self._drop([row["id"] for row in spec["requests"]], lambda ids: with_requests(spec, ids), finest)

    def _drop_entries(self) -> None:
        for path, entries in list(fields(self.spec)):
            if path[-1] in ("faults", "steps", "dependencies"):
                self._drop_from(path, entries)

    def _drop_from(self, path: FieldPath, entries: list[Any]) -> None:
        spec = self.spec
        self._drop(entries, lambda kept: changed(spec, [(path, kept or DROP)]))

    def _simplify_cluster(self) -> None:
        for pool in ("decode", "prefill"):
            if role := value_at(self.spec, ("engine", pool)):
                self.attempt(self.spec | {"engine": role})
        for key, value in _EASIER_TO_READ.items() if rules_of(self.spec).polls else ():
            ranks = [path for path, _ in fields(self.spec) if path[-1] == "rank"]
            self.attempt(changed(self.spec, [((*path, key), value) for path in ranks]))
        if workers := self.spec["topology"].get("decode"):
            pools = [(path, DROP) for path, _ in fields(self.spec) if path[0] == "faults" and path[-1] == "pool"]
            self.attempt(changed(self.spec, [(("topology",), {"kind": "aggregated", "workers": workers}), *pools]))
        # Speculation often matters only because it makes a request need memory sooner, as more output would.
        if drafts := [(path, DROP) for path, _ in fields(self.spec) if path[-1] in _SPECULATION]:
            longer = [(path, tokens + _MOST_DRAFTS) for path, tokens in self._numbers("output_tokens")]
            self.attempt(changed(self.spec, [*drafts, *longer]))

    def _smaller_clusters(self) -> Iterator[Json]:
        """Shrink the cluster too: requests that only occupy other workers, or fill a cache, can go only with it."""
        spec = self.spec
        rows = spec["requests"]
        if len(rows) > _FEW // 2:
            return
        one_worker = [(path, 1) for path, _ in self._numbers("initial_workers", "dp_size")]
        caches = [path for path, _ in self._numbers("num_gpu_blocks")]
        block = self._block_size()
        for count in range(1, min(len(rows), 4)):
            for kept in combinations(rows, count):
                fewer = changed(with_requests(spec, [row["id"] for row in kept]), one_worker)
                yield fewer
                if block:
                    full = sum(-(-row["input_tokens"] // block) for row in kept)
                    together = [(("requests", index, "arrival_time_ms"), 0) for index in range(count)]
                    yield changed(fewer, [*together, *((path, full) for path in caches)])

    def _block_size(self) -> int | None:
        return next((int(size) for _, size in self._numbers("block_size")), None)

    def _drop_keys(self) -> None:
        # First each key of the requests from all of them at once, since some make sense only so.
        for keys in _DROPPED_TOGETHER:
            self.attempt(changed(self.spec, [(path, DROP) for path, _ in fields(self.spec) if path[-1] in keys]))
        spec = self.spec
        named = {*_UNITS, *(_EASIER_TO_READ if rules_of(spec).polls else ())}
        paths = [path for path, _ in fields(spec) if path[-1] not in _KEPT and named.isdisjoint(path)]

        def keeping(kept: list[FieldPath]) -> Json:
            left = set(kept)
            return changed(spec, [(path, DROP) for path in paths if path not in left])

        self._drop(paths, keeping)

    def _numbers(self, *keys: str) -> Iterator[tuple[FieldPath, float]]:
        return (
            (path, value) for path, value in fields(self.spec) if path[-1] in keys and value and "metadata" not in path
        )

    def _halve(self, *keys: str) -> None:
        """Halve the values together, as one alone often cannot go down."""
        while self.attempt(changed(self.spec, [(path, -(-value // 2)) for path, value in self._numbers(*keys)])):
            pass

    def _shed_blocks(self) -> None:
        """Take whole blocks from one prompt and from the caches together, which leaves them just as full."""
        block = self._block_size()
        if block is None or not any(self._numbers("num_gpu_blocks")):
            return
        for path, tokens in list(self._numbers("input_tokens")):
            blocks = int(tokens - 1) // block
            while blocks:
                caches = [(at, max(size - blocks, 1)) for at, size in self._numbers("num_gpu_blocks")]
                if self.attempt(changed(self.spec, [(path, tokens - blocks * block), *caches])):
                    break
                blocks //= 2

    def _lower_numbers(self) -> None:
        start_ms = min(row["arrival_time_ms"] for row in self.spec["requests"])
        self.attempt(changed(self.spec, [(path, ms - start_ms) for path, ms in self._numbers("arrival_time_ms")]))
        for key, least in _LEAST.items():
            self.attempt(changed(self.spec, [(path, least) for path, _ in self._numbers(key)]))
            for path, value in list(self._numbers(key)):
                self._lower(path, least, value)

    def _lower(self, path: FieldPath, least: int, value: float) -> None:
        def takes(number: int) -> bool:
            return self.attempt(changed(self.spec, [(path, number)]))

        if value <= least or takes(least):
            return
        # If the next number down does not do, it is seldom worth a search.
        low, high = least, -int(-value // 1) - 1
        if high <= least:
            return
        if not takes(high) and not takes(high := max(high // 2, least)):
            return
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if takes(middle) else (middle, high)

    def _tidy(self) -> None:
        for path, _ in list(self._numbers(*_UNITS, "async_scheduling")):
            self.attempt(changed(self.spec, [(path, DROP)]))
        prompts = [(path, ids) for path, ids in fields(self.spec) if path[-1] == "hash_ids"]
        numbers = {old: new for new, old in enumerate(dict.fromkeys(i for _, ids in prompts for i in ids), start=1)}
        self.attempt(changed(self.spec, [(path, [numbers[i] for i in ids]) for path, ids in prompts]))


_SMALL = 32


@dataclass(frozen=True, slots=True)
class Shrunk:
    failure: Failure
    runs: int
    finished: bool
    """False if the time ran out, or the user stopped it."""


def shrink(failure: Failure, oracle: Oracle, deadline: float, known_entries: Sequence[KnownEntry] = ()) -> Shrunk:
    shrinker = _Shrinker(failure, oracle, deadline, known_entries)
    try:
        with until(deadline):
            shrinker.run()
    except KeyboardInterrupt:
        return Shrunk(shrinker.best, shrinker.runs, finished=False)
    return Shrunk(shrinker.best, shrinker.runs, finished=True)


class _Shrinker:
    def __init__(self, failure: Failure, oracle: Oracle, deadline: float, known_entries: Sequence[KnownEntry]) -> None:
        self.best, self.runs = failure, 0
        self._oracle, self._deadline, self._known_entries = oracle, deadline, known_entries
        self._one_at_a_time = failure.real_clock and failure.spec.get("max_in_flight") == 1
        self._troubles: frozenset[str] = frozenset()

    def run(self) -> None:
        scenario = load_scenario(self.best.spec)
        log = offline_log(scenario)
        troubled = first_abnormal(log)
        self._troubles = frozenset(troubled)
        spec, finding = document_of(scenario), self.best.finding
        reducer = Reducer(spec, self._still_fails)
        suspected = sorted(troubled.items()) if finding.rule == "no-stall" else []
        guesses = (self._least_with(outcome, spec, _around(request, spec, log)) for outcome, request in suspected)
        any(map(reducer.attempt, chain(guesses, _around(finding.request, spec, log))))
        reducer.run()

    def _least_with(self, outcome: str, spec: Json, shortcuts: Iterator[Json]) -> Json:
        """Guess a smaller spec from the replayer alone, since each stall costs the target's whole time limit."""
        allowed = self._troubles

        def has_it(smaller: Json) -> bool:
            nonlocal allowed
            scenario = self._load(smaller)
            met = abnormal_outcomes(scenario) if scenario else frozenset()
            if holds := outcome in met and met <= allowed:
                allowed = met
            return holds

        guess = Reducer(spec, has_it)
        any(map(guess.attempt, shortcuts))
        guess.run()
        return guess.spec

    def _load(self, spec: Json) -> Scenario | None:
        require_time(self._deadline)
        if self._one_at_a_time and spec.get("max_in_flight") != 1:
            return None
        try:
            return load_scenario(spec)
        except InputError:
            return None

    def _still_fails(self, spec: Json) -> bool:
        scenario = self._load(spec)
        try:
            # A smaller cache must not turn a deadlock into a request that never fits, though both are stalls.
            if scenario is None or not (met := abnormal_outcomes(scenario)) <= self._troubles:
                return False
            self.runs += 1
            verdict = self._oracle.judge(scenario)
        except InputError:
            return False
        findings, _ = filter_known(verdict, scenario, self._oracle, self._known_entries)
        if not findings or _reason(findings[0]) != _reason(self.best.finding):
            return False
        self.best = replace(self._oracle.failure(spec, verdict, findings), real_clock=self.best.real_clock)
        self._troubles = met
        return True


def _reason(finding: Finding) -> tuple[str | None, ...]:
    """Return what a smaller spec must still show first. A crash is known by its last line, without the numbers."""
    last_line = [finding.message, *filter(str.strip, finding.context)][-1] if finding.rule == CRASH else ""
    kind = next((event["kind"] for event in finding.events if event), None)
    return finding.rule, finding.log, finding.field or kind, re.sub(r"\S*\d\S*", "", last_line).partition("[")[0]


def _around(culprit: str | None, spec: Json, log: EventLog) -> Iterator[Json]:
    """Ever more of a long workload around one request. The cause is mostly near, and small runs are cheap."""
    order = [event["request"] for event in log.events if event["kind"] == "arrived"]
    if len(order) <= _SMALL:
        return
    sizes = [4**power for power in range(len(order).bit_length() // 2)]
    if culprit not in order:
        yield from (with_requests(spec, order[:size]) for size in sizes)
        return
    # What arrives after the culprit has ended cannot have harmed it.
    life = takewhile(lambda event: (event["kind"], event.get("request")) != ("terminal", culprit), log.events)
    at, end = order.index(culprit), sum(event["kind"] == "arrived" for event in life)
    worker_of = {e["request"]: e["worker"] for e in log.events if e["kind"] == "placed" and e["pool"] != "prefill"}
    pool = "workers" if "workers" in spec["topology"] else "decode"
    alone = changed(spec, [(("topology", pool, "initial_workers"), 1)])
    for size in sizes:
        near = order[max(at - size + 1, 0) : min(at + size, end)]
        # Leaving requests out moves the rest to other workers, so try those of the culprit's worker on one.
        yield with_requests(alone, [other for other in near if worker_of.get(other) == worker_of.get(culprit)])
        yield with_requests(spec, near)
        # A burst stands in for the backlog that the requests before had built up.
        burst = with_requests(alone, near)
        yield burst | {"requests": [row | {"arrival_time_ms": 0} for row in burst["requests"]]}
    yield with_requests(spec, order[:end])
