"""Fitting a cell to a system that cannot take the case's own settings.

Every length in the case and in its expectations is stretched by one factor, so the case keeps its arithmetic in
blocks. The factor makes a block of the case a whole number of the system's blocks and, if the case is about memory and
the system's is larger, makes the case fill that. The replayer then shows whether the case still makes its point.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import lcm
from typing import Any, Final

from harness.conformance.cases import Cell
from harness.conformance.expectations import check_expectations, most_running
from harness.errors import InputError
from harness.events.log import EventLog
from harness.replayer.run import offline_log
from harness.spec.capabilities import Capabilities, Limits
from harness.spec.case import Expectation, OrderExpectation
from harness.spec.engine import RankConfig
from harness.targets.support import Lack, features_of, lacking, settings_of
from harness.workload.request import Scenario
from harness.workload.scenario import load_scenario, self_contained

_Json = dict[str, Any]

_SWITCHES: Final = ("enable_prefix_caching", "enable_chunked_prefill", "async_scheduling")
_EXPECTED_LENGTHS: Final = (
    "first_reuse", "reused_input_tokens", "input_length", "tokens", "missing_tokens", "tokens_at_most",
)  # fmt: skip
_EXPECTED_OUTPUTS: Final = ("output_length", "requested_output_length")
_OVERSIZED: Final = "oversized requests"
_MOST_TOKENS: Final = {"real": 40_000, None: 400_000}
"""A case is not blown up beyond this to fill a large cache."""


@dataclass(frozen=True, slots=True)
class Fitted:
    """A cell as a system can run it."""

    cell: Cell
    changes: str = ""
    """In words."""
    lost: tuple[Lack, ...] = ()
    """What keeps it from making its whole point."""


class _Stretch:
    """Maps the lengths of a case. One that is a token short of a block's edge, or a token past it, stays so."""

    def __init__(self, scenario: Scenario, factor: int) -> None:
        self.factor, size = factor, scenario.spec.pools[0].rank.block_tokens
        self._prompts = {request.id: request.input_length for request in scenario.requests}
        # Other units than whole blocks would no longer add up.
        grows = any(request.follows and request.follows.extends_prompt for request in scenario.requests)
        self._size = 1 if grows or scenario.spec.trace_block_size % size or size < 3 else size

    def length(self, tokens: int) -> int:
        beyond = 0 if self._size == 1 else {1: 1, self._size - 1: -1}.get(tokens % self._size, 0)
        return (tokens - beyond) * self.factor + beyond

    def output(self, request: str | None, tokens: int) -> int:
        prompt = self._prompts.get(request or "", 0)
        # A request that ends with its prefill must still do so.
        return tokens if tokens == 1 and self._size > 1 else self.length(prompt + tokens) - self.length(prompt)

    def token_ids(self, ids: list[int], start: int) -> list[int]:
        if start and len(ids) == 1 and self._size > 1:
            return ids
        spans = ((token, self.length(at + 1) - self.length(at)) for at, token in enumerate(ids, start))
        return [token for token, copies in spans for _ in range(copies)]

    def expectation(self, written: Any) -> Any:
        if isinstance(written, OrderExpectation):
            return written.model_copy(update={"sequence": list(map(self.expectation, written.sequence))})
        values = {key: value for key, value in written if value}
        request = values.get("id", values.get("request"))
        update = {key: self.length(values[key]) for key in _EXPECTED_LENGTHS if key in values}
        update |= {key: self.output(request, values[key]) for key in (*_EXPECTED_OUTPUTS, "index") if key in values}
        return written.model_copy(update=update)


def fit(cell: Cell, capabilities: Capabilities) -> Fitted:
    """Return the nearest cell within the limits. If there is none, `lacking` says why of the one returned."""
    scenario, limits = cell.scenario, capabilities.limits
    switches = _switches(scenario, capabilities)
    if not (switches or any(_forced(pool.rank, limits) for pool in scenario.spec.pools)):
        return Fitted(cell)
    try:
        switched = load_scenario(_with_settings(self_contained(scenario), scenario, switches))
    except InputError:
        return Fitted(cell)
    # Unchunked, a long prompt is one that the system may reject.
    if _OVERSIZED in dict(features_of(switched)).keys() - dict(features_of(scenario)):
        return Fitted(cell)
    log = offline_log(switched)
    kept = still_holding(cell.expectations, log, capabilities)
    lost = [_loss(capabilities, setting) for setting in switches if len(kept) < len(cell.expectations)]
    point, best = _point(scenario, log), Fitted(cell)
    for factor in _factors(scenario, capabilities):
        stretch = _Stretch(scenario, factor)
        try:
            scaled, forced = _scaled(switched, stretch, capabilities)
        except InputError:
            continue
        if any(lack.key == "limits" for lack in lacking(capabilities, scaled)):
            continue
        log, wanted = offline_log(scaled), {place: stretch.expectation(e) for place, e in kept.items()}
        held = still_holding(wanted, log, capabilities)
        changes = [f"{setting} {value}".lower() for setting, value in (switches | forced).items()]
        changes += [f"lengths times {factor}"] * (factor > 1)
        best = Fitted(replace(cell, scenario=scaled, expectations=held), ", ".join(changes), tuple(lost))
        # Another block size alone changes no count of blocks.
        if len(held) == len(wanted) and (forced.keys() <= {"block_size"} or _point(scaled, log) == point):
            return best
        blamed = _blamed(scenario, forced) or [*switches]
        best = replace(best, lost=(*lost, *(_loss(capabilities, setting) for setting in blamed)))
    return best


def still_holding(
    expectations: Mapping[str, Expectation], log: EventLog, capabilities: Capabilities | None = None
) -> dict[str, Expectation]:
    """Return the expectations that the replayer's log of a changed cell bears out."""
    timed = not capabilities or capabilities.clock != "real"
    return {at: e for at, e in expectations.items() if not check_expectations(log, {at: e}, timed=timed).broken}


def _switches(scenario: Scenario, capabilities: Capabilities) -> dict[str, int]:
    """Return the switches that must be turned: those that are fixed, and those of a feature that is missing."""
    has = {setting: getattr(capabilities.limits, setting) for setting in _SWITCHES}
    if "prefix caching" not in capabilities.features:
        has["enable_prefix_caching"] = False
    return {
        setting: value
        for pool in scenario.spec.pools
        for setting, value in has.items()
        if value not in (None, settings_of(pool.rank)[setting])
    }


def _forced(rank: RankConfig, limits: Limits) -> dict[str, int]:
    """Return the sizes that the system would have in place of these."""
    forced = {}
    for setting, value in settings_of(rank).items():
        if setting in _SWITCHES:
            continue
        span = limits.range_of(setting)
        has = span.nearest(value) if value else span.max if span.min == span.max else None
        if has and has != value:
            forced[setting] = has
    return forced


def _factors(scenario: Scenario, capabilities: Capabilities) -> Iterator[int]:
    """Yield the least factor, then those at which the case meets a larger limit, and the least as a last resort."""
    rank, limits = scenario.spec.pools[0].rank, capabilities.limits
    size = limits.nearest("block_size", rank.block_tokens)
    least = lcm(size, rank.block_tokens) // rank.block_tokens
    yield least
    tokens = max(_tokens(scenario), 1)
    reaching = [
        limits.range_of("num_gpu_blocks").min * size // (rank.num_gpu_blocks * rank.block_tokens),
        limits.range_of("max_num_batched_tokens").min // rank.max_num_batched_tokens,
        limits.range_of("max_model_len").min // (rank.max_model_len or 1),
    ]
    most = _MOST_TOKENS["real" if capabilities.clock == "real" else None] // tokens
    if larger := sorted({factor // least * least for factor in reaching if 2 * least <= factor <= most}):
        yield from (*larger, least)


def _tokens(scenario: Scenario) -> int:
    return sum(request.input_length + request.output_length for request in scenario.requests)


def _scaled(scenario: Scenario, stretch: _Stretch, capabilities: Capabilities) -> tuple[Scenario, dict[str, int]]:
    """Return the scenario with every length stretched, within the limits, and the sizes that those forced."""
    spec, tokens, limits = self_contained(scenario), _tokens(scenario), capabilities.limits
    factor = stretch.factor
    # Longer outputs take longer, so a gap that kept two requests apart grows too. Real time is too dear for that.
    slowdown = 1 if capabilities.clock == "real" else factor
    spec["trace_block_size"] *= factor
    for row in spec["requests"]:
        for key, start in (("input_token_ids", 0), ("output_token_ids", row["input_tokens"])):
            if key in row:
                row[key] = stretch.token_ids(row[key], start)
        row |= {key: stretch.output(row["id"], row[key]) for key in ("output_tokens", "max_tokens") if key in row}
        row["input_tokens"] = stretch.length(row["input_tokens"])
        row["arrival_time_ms"] *= slowdown
    forced: dict[str, int] = {}
    for pool in scenario.spec.pools:
        rank, written = pool.rank, _rank_in(spec, pool.name)
        size = limits.nearest("block_size", rank.block_tokens)
        sizes = {"block_size": size, "num_gpu_blocks": rank.num_gpu_blocks * rank.block_tokens * factor // size}
        sizes |= {"max_model_len": stretch.length(rank.max_model_len)} if rank.max_model_len else {}
        sizes["max_num_batched_tokens"] = _budget(rank.max_num_batched_tokens, tokens, stretch)
        if rank.rule_set.reads("sglang"):
            written["sglang"]["chunked_prefill_size"] = _budget(rank.sglang.chunked_prefill_size, tokens, stretch)
        forced |= {"block_size": size} if size != rank.block_tokens else {}
        forced |= (sized := _forced(rank.model_copy(update=sizes), limits))
        written |= sizes | sized
    return load_scenario(spec), forced


def _budget(budget: int, tokens: int, stretch: _Stretch) -> int:
    """Scale a budget of a pass. One that all the case's tokens cannot use up need only stay so."""
    return stretch.length(budget) if budget < tokens else max(budget, 2 * tokens * (stretch.factor - 1))


def _rank_in(spec: _Json, pool: str) -> _Json:
    engine = spec.setdefault("engine", {})
    rank: _Json = engine.get(pool, engine).setdefault("rank", RankConfig().model_dump(mode="json", exclude_none=True))
    return rank


def _with_settings(spec: _Json, scenario: Scenario, settings: Mapping[str, int]) -> _Json:
    for pool in scenario.spec.pools:
        _rank_in(spec, pool.name).update(settings)
    return spec


def _point(scenario: Scenario, log: EventLog) -> tuple[object, ...]:
    """Sum up the limits that a run meets. A case that meets others tests something else."""
    features = {feature for feature, _ in features_of(scenario)} & {"chunked prefill", "context limit"}
    pressure = {event["kind"] for event in log.events} & {"preempted", "kv_removed"}
    ends = {event["request"]: event["status"] for event in log.events if event["kind"] == "terminal"}
    return features, pressure, ends, most_running(log.events)[0]


def _blamed(scenario: Scenario, forced: Mapping[str, int]) -> list[str]:
    """Return the forced sizes that the case had chosen to bind, or else all."""
    rank, tokens = scenario.spec.pools[0].rank, _tokens(scenario)
    binds = {
        "num_gpu_blocks": (rank.num_gpu_blocks - len(scenario.requests)) * rank.block_tokens < tokens,
        "max_num_seqs": min(rank.max_running, forced.get("max_num_seqs", 0)) < len(scenario.requests),
        "max_num_batched_tokens": rank.max_num_batched_tokens < tokens,
        "max_model_len": rank.max_model_len is not None,
    }
    return [setting for setting in forced if binds.get(setting)] or [*forced]


def _loss(capabilities: Capabilities, setting: str) -> Lack:
    if setting == "enable_prefix_caching" and "prefix caching" not in capabilities.features:
        return Lack("features", "prefix caching", "it has no prefix caching")
    return Lack("limits", setting, f"it cannot have the case's `{setting}`")
