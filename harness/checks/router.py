"""Judging a KV router's choices on a real clock, from its own log. No other run is in the same state as it was."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from harness.checks.history import History
from harness.checks.router_state import Load, RankState, RequestLoad, last_step
from harness.checks.verdict import Finding, shown
from harness.events.log import Event
from harness.spec.limits import UNLIMITED
from harness.spec.replay import PoolSpec
from harness.spec.router import RouterConfig
from harness.util.formatting import counted

CHOICE, OVERLAP, QUEUE = "router-choice", "router-overlap", "router-queue"

_EVIDENCE = (
    *("router_heard.pool", "router_heard.worker", "router_heard.until_ms"),
    *("arrived.input_length", "placed.overlap_blocks", "kv_stored.blocks", "kv_removed.blocks", "queued"),
)
_ROUNDING = 1 + 1e-12


@dataclass(slots=True)
class RouterFindings:
    """The result of checking the router's choices, in all pools."""

    violations: list[Finding] = field(default_factory=list)
    rules: set[str] = field(default_factory=set)
    """Those that had something to judge."""
    ties: int = 0
    left_out: Counter[str] = field(default_factory=Counter)

    def findings(self) -> list[Finding]:
        """Return the first violation of each rule."""
        by_rule = [
            [violation for violation in self.violations if violation.rule == rule] for rule in (CHOICE, OVERLAP, QUEUE)
        ]
        return [replace(violations[0], others=len(violations) - 1) for violations in by_rule if violations]

    def not_compared(self) -> list[str]:
        return [what.format(counted(number, "placement")) for what, number in self.left_out.items()]


def bad_choice(request: str, pool: str, at_ms: float, chosen: int, costs: Mapping[int, float]) -> Finding:
    """Describe an illegal placement. `costs` has the usable ranks."""
    place = f"placed on {pool} worker {chosen} at {at_ms:.6f} ms"
    if chosen in costs:
        cheapest = min(costs, key=costs.__getitem__)
        message = f"{place} at a cost of {costs[chosen]:.10g}, but worker {cheapest} cost {costs[cheapest]:.10g}"
    else:
        message = f"{place}, which was not usable"
    listed = sorted({*sorted(costs, key=costs.__getitem__)[:16], chosen} & costs.keys())
    lines = [f"{'>' if rank == chosen else ' '} worker {rank}: {costs[rank]:.10g}" for rank in listed]
    return Finding(CHOICE, request, message, ["costs:", *lines])


def judge_choices(
    history: History, config: RouterConfig, pools: list[PoolSpec], metadata: Mapping[str, Mapping[str, Any]]
) -> RouterFindings:
    """Check every placement in the log. `metadata` has the requests' priorities, by id."""
    outcome = RouterFindings()
    if history.sees(*_EVIDENCE) and "blocks" in history.declared.get("arrived", ()):
        for pool in pools:
            _Router(history, config, pool, metadata, outcome).follow()
    else:
        why = "whether {} were the cheapest: the log does not show what the router had heard of the caches"
        outcome.left_out[why] = len(history.of("placed"))
    return outcome


class _Router:
    """Goes through one pool's decisions with the knowledge that its router had."""

    def __init__(
        self,
        history: History,
        config: RouterConfig,
        pool: PoolSpec,
        metadata: Mapping[str, Mapping[str, Any]],
        outcome: RouterFindings,
    ) -> None:
        self._history, self._config, self._metadata, self._outcome = history, config, metadata, outcome
        self._pool, self._size = pool.name, pool.rank.block_tokens
        self._tracks_prefill = config.router_track_prefill_tokens and pool.name != "decode"
        self._queue_policy = pool.rank.router_queue_policy or config.router_queue_policy
        budget, threshold = pool.rank.max_num_batched_tokens, config.router_queue_threshold
        self._busy_above = inf if threshold is None else threshold * (10_000_000 if budget >= UNLIMITED else budget)
        self._ranks = [RankState() for _ in range(pool.workers.initial_workers * pool.role.dp_size)]
        self._waiting: dict[str, tuple[list[int], tuple[float, ...]]] = {}
        """The overlaps on arrival, and the standing in the queue."""
        self._heard: dict[tuple[str, int], float] = {}
        self._placed_on: dict[str, RankState] = {}
        self._uncertain: set[str] = set()

    def follow(self) -> None:
        history, name = self._history, self._pool
        self._collect_unheard()
        batch_ms, killing = None, False
        for event in history.of(
            "arrived", "router_heard", "queued", "placed", "fault", "terminal", "handoff_completed"
        ):
            kind = event["kind"]
            if kind == "router_heard":
                self._heard[event["pool"], event["worker"]] = event["until_ms"]
            if event.get("pool", name) != name or event.get("worker", 0) >= len(self._ranks):
                continue
            killing = killing or event.get("fault") == "kill"
            if killing:
                if kind == "placed":
                    self._outcome.left_out["whether {} were the cheapest: a worker had been killed"] += 1
            elif kind == "router_heard":
                if event["t_ms"] != batch_ms:
                    batch_ms = event["t_ms"]
                    for rank in self._ranks:
                        rank.just_dropped.clear()
                self._ranks[event["worker"]].hear(event["until_ms"])
            elif kind == "arrived":
                self._drop_uncertain()
            elif kind == "queued" and self._has_arrived(event):
                self._enqueue(event)
            elif kind == "placed" and self._has_arrived(event):
                self._place(event)
            elif (request := event["request"]) in self._placed_on and kind != "fault":
                self._mark_uncertain(request)
            elif kind == "terminal":
                self._waiting.pop(request, None)

    def _has_arrived(self, event: Event) -> bool:
        return "arrived" in self._history.requests[event["request"]].positions

    def _collect_unheard(self) -> None:
        ends = {}
        for placed in self._history.of("placed"):
            end = last_step(self._history.requests[placed["request"]], self._pool)
            if placed["pool"] == self._pool and end:
                ends[id(end)] = placed["worker"]
        kinds = ("kv_stored", "kv_removed", "first_token", "source_held") if self._pool != "decode" else ()
        for event in self._history.of(*kinds, "source_released", "terminal"):
            worker = ends.get(id(event))
            if event["kind"] in kinds and event.get("pool") == self._pool:
                worker = event.get("worker")
            if worker is not None and worker < len(self._ranks):
                self._ranks[worker].unheard.append(event)

    # A handoff that is stopped loses its bookings when the router hears of the cleanup, which no event marks.

    def _mark_uncertain(self, request: str) -> None:
        req = self._history.requests[request]
        if last_step(req, self._pool) is None:
            self._placed_on[request].mark_uncertain(request)
            if req.value("handoff_completed", "outcome") == "canceled":
                self._uncertain.add(request)

    def _drop_uncertain(self) -> None:
        for request in list(self._uncertain):
            req = self._history.requests[request]
            heard = (self._heard.get((e["pool"], e["worker"]), -inf) for e in req.events if e["kind"] == "placed")
            if min(heard) >= req.value("handoff_completed", "t_ms"):
                self._uncertain.remove(request)
                self._placed_on[request].uncertain.pop(request, None)

    # Decisions

    def _prompt(self, request: str) -> tuple[int, list[int]]:
        req = self._history.requests[request]
        return req.value("arrived", "input_length"), req.value("arrived", "blocks") or []

    def _overlaps(self, request: str) -> list[int]:
        return [rank.overlap(self._prompt(request)[1]) for rank in self._ranks]

    def _active_blocks(self, request: str) -> frozenset[object]:
        length, blocks = self._prompt(request)
        if not self._config.router_track_active_blocks or self._pool == "prefill":
            return frozenset()
        if self._config.router_assume_kv_reuse and self._pool == "agg":
            return frozenset(blocks)
        return frozenset((request, position) for position in range(length // self._size))

    def _enqueue(self, event: Event) -> None:
        request, seconds = event["request"], event["t_ms"] / 1000
        overlaps, metadata = self._overlaps(request), self._metadata.get(request, {})
        jump = max(metadata.get("priority") or 0, 0)
        uncached = max(self._prompt(request)[0] - self._size * max(overlaps), 1)
        score = {"fcfs": jump - seconds, "lcfs": jump + seconds, "wspt": (1 + jump) / uncached}[self._queue_policy]
        self._waiting[request] = overlaps, (metadata.get("strict_priority") or 0, score, -seconds)
        least = min(rank.bounds(frozenset(), mid_report=False)[1].tokens for rank in self._ranks)
        if self._config.router_policy_config is None and least <= self._busy_above:
            self._violation(QUEUE, event, f"queued, though a worker had only {least} tokens to prefill")

    def _place(self, event: Event) -> None:
        request, chosen, outcome = event["request"], event["worker"], self._outcome
        overlaps, priority = self._waiting.pop(request, None) or (self._overlaps(request), None)
        length, blocks = self._prompt(request)[0], self._active_blocks(request)
        lows, highs = zip(*(rank.bounds(blocks, mid_report=priority is not None) for rank in self._ranks), strict=True)
        outcome.rules |= {CHOICE, OVERLAP}
        for name, due in (("overlap_blocks", overlaps[chosen]), ("best_overlap_blocks", max(overlaps))):
            if event.get(name, due) != due:
                self._violation(
                    OVERLAP, event, f"{name} is {event[name]}, but the KV events it had heard of give {due}"
                )
                break
        least_low, least_high = (min(load.tokens for load in loads) for loads in (lows, highs))
        self._judge_release(event, priority, least_low)
        # Where a load is uncertain, take the bound that favours the choice.
        costs = {rank: self._cost(length, overlaps[rank], high, least_low) for rank, high in enumerate(highs)}
        costs[chosen] = self._cost(length, overlaps[chosen], lows[chosen], least_high)
        if costs[chosen] > min(costs.values()) * _ROUNDING and not self._config.router_temperature:
            outcome.violations.append(bad_choice(request, self._pool, event["t_ms"], chosen, costs))
        outcome.ties += sorted(costs.values())[:2] == [costs[chosen]] * 2
        tokens = length - overlaps[chosen] * self._size if self._tracks_prefill else 0
        self._placed_on[request] = self._ranks[chosen]
        self._ranks[chosen].add(request, RequestLoad(tokens, blocks, 1))

    def _judge_release(self, event: Event, priority: tuple[float, ...] | None, least: int) -> None:
        if self._config.router_policy_config is not None:
            self._outcome.left_out["the waiting of {} in several queues: a race decides who is served"] += 1
            return
        if self._busy_above < inf:
            self._outcome.rules.add(QUEUE)
        if least > self._busy_above:
            self._violation(QUEUE, event, f"placed, though every worker had {least} tokens or more to prefill")
        elif ahead := next(self._ahead_of(priority), None):
            self._violation(QUEUE, event, f"placed before {shown(ahead)}, which stood ahead of it in the queue")

    def _ahead_of(self, priority: tuple[float, ...] | None) -> Iterator[str]:
        return (other for other, (_, theirs) in self._waiting.items() if priority is None or theirs > priority)

    def _cost(self, length: int, overlap: int, load: Load, least_tokens: int) -> float:
        config, size = self._config, self._size
        scale, credit = config.prefill_load_scale, config.overlap_score_credit
        if config.overlap_score_weight is not None:
            scale = config.overlap_score_weight
        backlog = max(load.tokens - least_tokens, 0) / size / max(-(-length // size), 1)
        credit *= 1 / (1 + config.overlap_score_credit_decay * backlog)
        prefill = max((load.tokens + length) / size - credit * overlap, 0.0) if self._tracks_prefill else 0.0
        return scale * prefill + load.blocks + config.decode_active_request_weight * load.requests

    def _violation(self, rule: str, event: Event, message: str) -> None:
        where = f"in the {self._pool} pool at {event['t_ms']:.6f} ms"
        self._outcome.violations.append(Finding(rule, event["request"], f"{where}: {message}"))
