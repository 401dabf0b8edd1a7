"""These hold the hits of an admission or a reservation to what the worker had."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from operator import attrgetter, itemgetter
from typing import NamedTuple

from harness.checks.history import History, RequestHistory, Worker, worker_of
from harness.checks.invariants.cache import KV_EVENTS
from harness.checks.invariants.handoff import handoff_invariant
from harness.checks.invariants.rule import Violations, invariant
from harness.checks.requests import grouped
from harness.events.log import Event
from harness.util.formatting import counted

_REUSE = "admitted.pool admitted.reused_input_tokens"
_MISSING = "destination_reserved.missing_tokens arrived.input_length pools.block_size pools.prefix_caching"


@dataclass(slots=True)
class _CachedInterval:
    """The time from a block's store on a worker to its eviction."""

    request: str
    from_ms: float
    until_ms: float = inf


class _CachedIntervals:
    """When each worker had each of the `wanted` blocks. Following only those keeps this small on a long log."""

    def __init__(self, history: History, wanted: Iterable[int]) -> None:
        blocks = set(wanted)
        self._intervals: dict[tuple[Worker, int], list[_CachedInterval]] = defaultdict(list)
        for event in history.of("kv_stored", "kv_removed", "worker_lost") if blocks else ():
            for block in blocks.intersection(event.get("blocks", blocks)):
                intervals = self._intervals[worker_of(event), block]
                if event["kind"] == "kv_stored":
                    intervals.append(_CachedInterval(event["request"], event["t_ms"]))
                elif intervals:
                    intervals[-1].until_ms = min(intervals[-1].until_ms, event["t_ms"])

    def between(self, worker: Worker, block: int, from_ms: float, until_ms: float) -> Iterator[_CachedInterval]:
        """Yield the intervals that overlap this one, ends included."""
        intervals = self._intervals.get((worker, block), [])
        for position in range(bisect_right(intervals, until_ms, key=attrgetter("from_ms")) - 1, -1, -1):
            if intervals[position].until_ms < from_ms:
                return
            yield intervals[position]


def _prompt(req: RequestHistory) -> list[int]:
    return req.value("arrived", "blocks") or []


def _is_first(req: RequestHistory, admission: Event) -> bool:
    return req.first(f"admitted on {admission['pool']}") is admission


def _hits(history: History) -> Iterator[tuple[RequestHistory, int, Event, bool]]:
    """Yield each admission with reuse, its position, and whether it may be a later chunk, which counts earlier ones."""
    reusing = dict.fromkeys(event["request"] for event in history.of("admitted") if event["reused_input_tokens"])
    for req in map(history.requests.__getitem__, reusing):
        running = set()
        for position, event in enumerate(req.events):
            if event["kind"] == "preempted":
                running.discard(event.get("pool"))
            elif event["kind"] == "admitted":
                chunked = history.quirks(event["pool"]).admits_each_chunk
                if event["reused_input_tokens"]:
                    yield req, position, event, chunked and event["pool"] in running
                running.add(event["pool"])


@invariant(f"{_REUSE} pools.block_size")
def reuse_whole_blocks(history: History) -> Violations:
    """Reuse is a whole number of blocks."""
    for event in history.of("admitted"):
        size = event["reused_input_tokens"] and history.setting(event["pool"], "block_size")
        if size and event["reused_input_tokens"] % size:
            yield event, f"{event['reused_input_tokens']} tokens are reused, and a block has {size}"


@invariant(f"{_REUSE} arrived.input_length arrived.requested_output_length")
def reuse_bounded(history: History) -> Violations:
    """An admission reuses no more than the prompt and the tokens made so far."""
    counts_tokens = history.sees("token")

    @lru_cache(maxsize=1)
    def token_positions(request: str) -> list[int]:
        return [at for at, event in enumerate(history.requests[request].events) if event["kind"] == "token"]

    for req, position, event, _ in _hits(history):
        if arrival := req.first("arrived"):
            known = arrival["input_length"]
            # Tokens made after a stop reach no client, and so are not in the log.
            if counts_tokens and position < req.positions.get("terminal", inf):
                known += bisect_right(token_positions(event["request"]), position)
            elif not _is_first(req, event):
                known += arrival["requested_output_length"]
            if event["reused_input_tokens"] > known:
                yield event, f"{event['reused_input_tokens']} tokens are reused, but the request has at most {known}"


@invariant(f"{_REUSE} pools.prefix_caching pools.engine_type")
def reuse_needs_caching(history: History) -> Violations:
    """With prefix caching off nothing is reused, except a request's own earlier chunks on Dynamo's SGLang."""
    if all(pool["prefix_caching"] for pool in history.pools.values()):
        return
    for _, _, event, later_chunk in _hits(history):
        if not later_chunk and history.setting(event["pool"], "prefix_caching") is False:
            yield event, f"{event['reused_input_tokens']} tokens are reused although prefix caching is off"


class _Claim(NamedTuple):
    """The prompt blocks that an admission reuses."""

    admission: Event
    is_first: bool
    end_ms: float
    """By when the admission's pass was over."""
    blocks: list[int]


def _claims(history: History) -> Iterator[_Claim]:
    for req, position, event, later_chunk in _hits(history):
        size = history.setting(event["pool"], "block_size")
        if later_chunk or not size or not (blocks := _prompt(req)[: event["reused_input_tokens"] // size]):
            continue
        start_ms = event["t_ms"]
        # A pass shows its stores at its end, which is no later than the next thing that happens to the request.
        later: Iterator[Event] = map(req.events.__getitem__, range(position, len(req.events)))
        if history.setting(event["pool"], "async_scheduling"):
            later = filter(lambda e: e["kind"] != "preempted", later)  # That is decided while the pass is under way.
        end_ms = next((e["t_ms"] for e in later if e["t_ms"] > start_ms and _follows_pass(e, event["pool"])), None)
        if (end_ms is None and not req.completed) or history.lost(event, end_ms or start_ms):
            continue  # The pass was never delivered.
        yield _Claim(event, _is_first(req, event), end_ms or start_ms, blocks)


@invariant(f"{_REUSE} admitted.worker arrived.blocks pools.block_size pools.engine_type {KV_EVENTS}", gathers=_claims)
def reuse_was_stored(history: History, claims: list[_Claim]) -> Violations:
    """An admission reuses only prompt blocks that its worker has, or that another request stores in the same pass."""
    intervals = _CachedIntervals(history, (block for claim in claims for block in claim.blocks))
    for event, is_first, end_ms, blocks in claims:
        for index, block in enumerate(blocks):
            candidates = intervals.between(worker_of(event), block, event["t_ms"], end_ms)
            if not any(_could_hit(history, event, interval, is_first=is_first) for interval in candidates):
                reused = event["reused_input_tokens"]
                yield event, f"{reused} tokens are reused, but the worker has only {counted(index, 'block')} of them"
                break


def _follows_pass(event: Event, pool: str) -> bool:
    """A fault, and the cleanup on the other side, can come in the middle of the request's pass."""
    return event.get("pool") == pool or event.get("status") == "completed"


def _could_hit(history: History, admission: Event, interval: _CachedInterval, *, is_first: bool = False) -> bool:
    start_ms = admission["t_ms"]
    if interval.request == admission["request"]:
        return interval.from_ms <= start_ms and (admission["pool"] == "decode" or not is_first)
    return bool(
        interval.from_ms <= start_ms
        or history.server  # Its admissions are dated at the send.
        or history.derived(_admitted_ms).get((interval.request, admission["pool"]), inf) <= start_ms
    )


def _admitted_ms(history: History) -> dict[tuple[str, str | None], float]:
    """When each request was first admitted in each pool."""
    return {(event["request"], event.get("pool")): event["t_ms"] for event in reversed(history.of("admitted"))}


def _stores_due(history: History) -> Iterator[tuple[Event, int]]:
    """Each placement on a worker that must get the prompt from another request, with the prompt's last block."""
    stores = grouped(history.of("kv_stored"), itemgetter("request", "pool", "worker"))
    for event in history.of("placed"):
        req, pool = history.requests[event["request"]], event["pool"]
        if not (req.completed and (prompt := _prompt(req)) and history.setting(pool, "prefix_caching")):
            continue
        if (
            pool == "prefill"
            and history.quirks(pool).source_stores_on_release
            and "source_released" not in req.positions
        ):
            continue
        own = stores.get((req.id, pool, event["worker"]), ())
        if not any(store["t_ms"] >= event["t_ms"] and prompt[-1] in store["blocks"] for store in own):
            yield event, prompt[-1]


@invariant(
    f"arrived.blocks placed.pool placed.worker terminal.status pools.prefix_caching {KV_EVENTS}", gathers=_stores_due
)
def prompt_gets_stored(history: History, due: list[tuple[Event, int]]) -> Violations:
    """With prefix caching on, each worker of a completed request had its prompt's last full block at some time."""
    intervals = _CachedIntervals(history, (block for _, block in due))
    for event, block in due:
        if not any(intervals.between(worker_of(event), block, event["t_ms"], inf)):
            yield event, f"{event['pool']} worker {event['worker']} never stores the end of this prompt"


def _reservations(history: History) -> Iterator[tuple[Event, RequestHistory, int, int]]:
    """Each reservation, with the block size and the tokens that it would miss in an empty cache."""
    size = history.setting("decode", "block_size")
    for event in history.of("destination_reserved") if size else ():
        req = history.requests[event["request"]]
        if arrival := req.first("arrived"):
            yield event, req, size, -(-arrival["input_length"] // size) * size


@handoff_invariant(_MISSING)
def missing_whole_blocks(history: History) -> Violations:
    """A reservation misses whole blocks: at most the prompt's, at least its partial one, and all with caching off."""
    caching = history.setting("decode", "prefix_caching")
    for event, req, size, most in _reservations(history):
        missing, partial = event["missing_tokens"], req.value("arrived", "input_length") % size
        least = (size if partial else 0) if caching else most
        if missing % size or not least <= missing <= most:
            yield event, f"{missing} tokens are missing; it must be a multiple of {size} from {least} to {most}"


def _expected_hits(history: History) -> Iterator[tuple[Event, list[int], int]]:
    """Each reservation, with the blocks that it counts on and the one after them, and the number of the former."""
    for event, req, size, most in _reservations(history) if history.setting("decode", "prefix_caching") else ():
        hits = max(0, most - event["missing_tokens"]) // size
        yield event, _prompt(req)[: hits + 1], hits


@handoff_invariant(f"{_MISSING} destination_reserved.worker arrived.blocks {KV_EVENTS}", gathers=_expected_hits)
def missing_matches_cache(history: History, claims: list[tuple[Event, list[int], int]]) -> Violations:
    """A reservation misses just what follows the longest prefix that the destination has, or on vLLM the last block."""
    if not claims:
        return
    intervals = _CachedIntervals(history, (block for _, blocks, _ in claims for block in blocks))
    quirks = history.quirks("decode")
    shown = _times_shown(history) if quirks.reserves_within_pass else {}
    for event, blocks, hits in claims:
        now_ms, worker = event["t_ms"], ("decode", event["worker"])
        excused = quirks.transfers_last_block and event["missing_tokens"] == history.setting("decode", "block_size")
        excused = excused or (quirks.transfers_whole_prompt and not hits)
        times = shown.get(worker, [])
        shown_ms = times[at] if (at := bisect_right(times, now_ms)) < len(times) else inf
        if quirks.reserves_within_pass and (history.lost(event, shown_ms) or (shown_ms == inf and not history.whole)):
            continue  # The pass was never delivered.
        end_ms = now_ms if shown_ms == inf else shown_ms
        for index, block in enumerate(blocks):
            # What others store or evict at this very instant may have come before the reservation or after it.
            around = [
                interval
                for interval in intervals.between(worker, block, now_ms, end_ms)
                if interval.request != event["request"] and _could_hit(history, event | {"pool": "decode"}, interval)
            ]
            if index < hits and not around:
                yield event, f"it counts on {counted(hits, 'block')}, but the destination has only {index} of them"
                break
            if index == hits and not excused and any(s.from_ms < now_ms and end_ms < s.until_ms for s in around):
                yield event, f"block {index} of the prompt counts as missing, but the destination has it"


def _times_shown(history: History) -> dict[Worker, list[float]]:
    """When each worker showed a token or a change to its cache."""
    times: dict[Worker, list[float]] = defaultdict(list)
    for event in history.of("token", "kv_stored", "kv_removed"):
        seen = times[worker_of(event)]
        if not seen or seen[-1] != event["t_ms"]:
            seen.append(event["t_ms"])
    return times
