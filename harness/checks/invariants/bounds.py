"""Batching decides how much overlapping requests reuse, but only within these bounds, which no race excuses.
They apply to the pool that computes prompts, in every topology, and need no KV events.

- A request cannot have computed what it says that it reused, so two cold requests cannot both hit on each other.
- A cache counts as full once all the blocks that its requests have computed or may generate exceed its memory.
- If the log does not name the worker, a prefix may be missed once on each worker of the pool.
- The bounds on hits do not apply to a run that stalled. `missed-hit` does not apply after a `kill`, nor to a prompt
  that Dynamo's SGLang admits in several chunks.
"""

from bisect import bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from math import gcd, inf

from harness.checks.history import History
from harness.checks.invariants.rule import Violations, invariant
from harness.checks.prefixes import Lookup, Prefixes, admission_of, lookups
from harness.checks.verdict import shown
from harness.util.formatting import counted

_NEEDS = "admitted.reused_input_tokens arrived lengths prefixes"
_ANY_BLOCK, _ANY_CACHE = 64, 32_768
"""In tokens: the largest block and the smallest cache that are assumed of a server which the spec does not describe."""
_DRAFT_TOKENS = 5
_DESCRIBE = (
    "If the server has more workers, or a small cache or none, say so with --num-workers, or with block_size and "
    "num_gpu_blocks or enable_prefix_caching in --extra-engine-args"
)
_LEAVES, _ARRIVES, _MAY_LOOK, _HAS_LOOKED = range(4)
"""The steps of a lookup, in their order within an instant."""


def _steps(prefixes: Prefixes) -> Iterator[tuple[int, Lookup]]:
    """Yield the steps of all lookups in order of time."""
    later: list[tuple[float, int, int, Lookup]] = []
    for number, one in enumerate(prefixes.lookups):
        while later and later[0] < (one.arrived_ms, _ARRIVES):
            yield heappop(later)[1::2]
        yield _ARRIVES, one
        may_ms = max(one.arrived_ms, one.admitted_ms or 0.0)
        heappush(later, (may_ms, _MAY_LOOK, number, one))
        heappush(later, (max(may_ms, one.latest_ms), _HAS_LOOKED, number, one))
        if may_ms < one.left_ms < inf:
            heappush(later, (one.left_ms, _LEAVES, number, one))
    yield from ((step, one) for _, step, _, one in sorted(later))


class _Computed:
    """How far along each chain every token has been computed on one worker, by whichever request."""

    def __init__(self) -> None:
        self._reach: dict[str, int] = {}
        self._ahead: dict[str, list[tuple[int, int]]] = {}
        """Heaps of the spans that lie beyond a gap."""

    def add(self, chain: str, start: int, first: int, end: int) -> None:
        ahead, reach = self._ahead.pop(chain, []), self.reach(chain, start)
        heappush(ahead, (first, end))
        while ahead and ahead[0][0] <= reach:
            reach = max(reach, heappop(ahead)[1])
        self._reach[chain] = reach
        if ahead:
            self._ahead[chain] = ahead

    def reach(self, chain: str, start: int) -> int:
        return self._reach.get(chain, start)


@invariant(_NEEDS, gathers=lookups)
def false_hit(history: History, all_lookups: list[Lookup]) -> Violations:
    """A first admission reuses only tokens that another request, which had arrived by then, computed on its worker."""
    if not any(one.reused for one in all_lookups):
        return
    prefixes = history.derived(Prefixes)
    chance = history.server.get("chance_tokens", 0)
    caching = history.setting(history.first_pool, "prefix_caching") is not False
    computes_last_token = not history.quirks(history.first_pool).reuses_whole_prompt
    computed: dict[int | None, _Computed] = defaultdict(_Computed)
    for step, one in _steps(prefixes):
        cache, unsure = computed[one.worker], chance is None or one.request in prefixes.may_repeat_output
        if step == _ARRIVES:
            # What it says that it reused, it cannot have brought. So requests cannot vouch for each other.
            first = 0 if unsure or one.reused <= chance else one.reused - chance
            for chain, start, end in prefixes.route(one.request, one.prompt + one.output):
                if first < end and (one.reused or chain in prefixes.shared_chains):
                    cache.add(chain, start, max(first, start), end)
        elif step == _HAS_LOOKED and one.reused:
            route = prefixes.route(one.request, one.reused)
            reached = (reach for chain, start, end in route if (reach := cache.reach(chain, start)) < end)
            most = min(reached, default=one.reused)
            if not caching:
                why = " although prefix caching is off"
            elif not unsure and one.reused > most + chance:
                why = f", but only {most:,} of this prompt had been computed before"
            elif one.reused > one.prompt:
                why = f", but the prompt has {one.prompt:,}"
            elif one.reused == one.prompt and one.output and computes_last_token:
                why = ", but the engine must compute a prompt's last token"
            else:
                continue
            yield admission_of(history, one), f"{counted(one.reused, 'token')} reused{why}"


@invariant(f"{_NEEDS} terminal.status pools.block_size pools.num_blocks pools.workers pools.dp_size", gathers=lookups)
def stale_hit(history: History, all_lookups: list[Lookup]) -> Violations:
    """A first admission reuses no more than could stay in memory beside a request that ran since it was last used."""
    pool, longest = history.pools.get(history.first_pool), max((one.reused for one in all_lookups), default=0)
    if pool is None or not longest or (prefixes := history.derived(Prefixes)).may_repeat_output:
        return
    if not history.sees("admitted.worker") and (_schedulers(pool) > 1 or _scales(history)):
        return
    size = pool["block_size"]
    if all((pool["num_blocks"] - one.held // size) * size >= longest for one in prefixes.lookups):
        return
    users: dict[tuple[int | None, str], list[tuple[int, Lookup]]] = defaultdict(list)
    """The requests on a chain, with how far they run along it, in the order of their leaving."""
    large: dict[int | None, list[tuple[int, Lookup]]] = defaultdict(list)
    """The finished requests that left little room, with that room in tokens."""
    for step, one in _steps(prefixes):
        if step == _ARRIVES:
            for chain, _, end in prefixes.route(one.request, one.prompt + one.output):
                insort(users[one.worker, chain], (end, one), key=_left_ms)
        elif step == _LEAVES and (room := (pool["num_blocks"] - one.held // size) * size) < longest:
            large[one.worker].append((room, one))
        elif step == _HAS_LOOKED and one.reused and large[one.worker]:
            chain, _, _ = next(prefixes.route(one.request, one.reused))
            last_first = reversed(users[one.worker, chain])
            used_ms = next((other.left_ms for end, other in last_first if end >= one.reused and other is not one), inf)
            since = bisect_right(large[one.worker], used_ms, key=_left_ms)
            for room, other in large[one.worker][since:]:
                between = used_ms <= other.arrived_ms and other.left_ms <= (one.admitted_ms or 0.0)
                if between and one.reused > (most := prefixes.shared(one, other) + room):
                    beside = f"request {shown(other.request)} left room for only {most:,} of them"
                    yield admission_of(history, one), f"{counted(one.reused, 'token')} reused, but {beside}"
                    break


def _left_ms(entry: tuple[int, Lookup]) -> float:
    return entry[1].left_ms


def _schedulers(pool: dict[str, int]) -> int:
    return pool["workers"] * pool["dp_size"]


def _scales(history: History) -> bool:
    return history.specified.get("scaling") or "worker_ready" in history.carried


def _keeps_its_cache(history: History) -> bool:
    """Whether only a lack of room can take a block from the first pool."""
    if history.setting(history.first_pool, "prefix_caching") is False or "worker_lost" in history.carried:
        return False
    if any("kill" in request.get("faults", ()) for request in history.asked.values()):
        return False
    return not _scales(history) or history.sees("admitted.worker")


class _FirstBlocks:
    """A cache evicts what was used longest ago, and a prompt from its end or, as SGLang does, all at once.

    So a first block outlasts any load of prompts that begin with it. Only the others can push it out.
    """

    def __init__(self, prefixes: Prefixes, size: int) -> None:
        self._prefixes, self._size = prefixes, size
        self._first: dict[str, str] = {}
        self._arrived: Counter[str | None] = Counter()
        self._left: Counter[str | None] = Counter()
        """The blocks of the requests with each first block, and under None of all."""
        self._longest: Counter[str] = Counter()
        self._gone_before: dict[str, int] = {}
        """For a request, the blocks of the others that had left when it arrived."""
        self._gone_by_last_use: Counter[str] = Counter()
        self._gone_at_lookup: dict[str, int] = {}

    def take(self, step: int, one: Lookup) -> None:
        name, blocks = one.request, (one.prompt + one.output + _DRAFT_TOKENS) // self._size + 1
        if step == _ARRIVES:
            whole = one.prompt >= self._size
            self._first[name] = first = next(self._prefixes.route(name, self._size))[0] if whole else ""
            self._arrived.update({None: blocks, first: blocks})
            self._longest[first] = max(self._longest[first], blocks)
            self._gone_before[name] = self._left[None] - self._left[first]
        elif step == _MAY_LOOK:
            self._gone_at_lookup[name] = self._gone_by_last_use[self._first[name]]
        elif step == _LEAVES:
            first = self._first[name]
            self._left.update({None: blocks, first: blocks})
            self._gone_by_last_use[first] = max(self._gone_by_last_use[first], self._gone_before[name])

    def pressure(self, one: Lookup) -> int:
        """The most blocks that other prompts can have taken since a finished request used this one's first.

        If there are any, a whole prompt must fit beside them.
        """
        first = self._first[one.request]
        others = self._arrived[None] - self._arrived[first] - self._gone_at_lookup[one.request]
        return others and others + self._longest[first]


def sure_hits(history: History, *, endless_cache: bool = False) -> Iterator[tuple[Lookup, int]]:
    """Each request that reused less than it must have found, with that amount.

    If the log does not name the worker, the amount is what every worker has. A request that missed a prefix ran on
    none of the workers that had it, so after it one more has.
    """
    prefixes, pool = history.derived(Prefixes), history.pools.get(history.first_pool, {})
    if not (_keeps_its_cache(history) and pool.keys() >= {"workers", "dp_size", "prefix_caching"}):
        return
    if not prefixes.shared_chains:
        return
    workers = 1 if history.sees("admitted.worker") else _schedulers(pool)
    # Any true block size divides every hit.
    size = pool.get("block_size") or gcd(*(one.reused for one in prefixes.lookups)) or _ANY_BLOCK
    room = pool["num_blocks"] if pool.keys() >= {"num_blocks", "block_size"} else _ANY_CACHE // size
    drafts = _DRAFT_TOKENS if pool.get("speculative") else 0
    used: Counter[int | None] = Counter()
    left: dict[tuple[int | None, str], list[int]] = defaultdict(list)
    """For a chain, at index k: how far along it at least k + 1 workers have the tokens."""
    found: dict[str, list[int]] = {}
    first_blocks = _FirstBlocks(prefixes, size) if history.server and _schedulers(pool) == 1 else None
    for step, one in _steps(prefixes):
        if first_blocks:
            first_blocks.take(step, one)
        if step == _ARRIVES:
            used[one.worker] += -(-(one.prompt + one.output + drafts) // size) - one.reused // size
        elif step == _MAY_LOOK:
            levels: list[int] = []
            for chain, _, end in prefixes.route(one.request, one.prompt):
                levels += (min(reach, end) for reach in left.get((one.worker, chain), [])[len(levels) :])
            # The last token is always computed, and a speculating engine also computes the block before it.
            usable = (min(reach, one.prompt - 1) // size * size - size * bool(drafts) for reach in levels)
            counts = one.whole and (one.admitted_ms is not None or not history.sees("admitted"))
            if counts and (missed := [tokens for tokens in usable if tokens > one.reused]):
                found[one.request] = missed
        elif step == _HAS_LOOKED:
            if len(missed := found.get(one.request, [])) >= workers and (endless_cache or used[one.worker] <= room):
                yield one, missed[workers - 1]
            elif missed and not one.reused and first_blocks and first_blocks.pressure(one) < room:
                yield one, size
        else:
            for level, tokens in enumerate([one.prompt, *found.get(one.request, ())][:workers]):
                for chain, _, end in prefixes.route(one.request, tokens):
                    if chain in prefixes.shared_chains:
                        reaches = left[one.worker, chain]
                        reaches[level : level + 1] = [max([end, *reaches[level : level + 1]])]


@invariant(f"{_NEEDS} terminal.status pools.prefix_caching", applies=_keeps_its_cache, gathers=lookups)
def missed_hit(history: History, _: list[Lookup]) -> Violations:
    """A first admission reuses the whole blocks that finished requests left on its worker, until its cache is full."""
    hint = f". {_DESCRIBE}" * bool(history.server)
    for one, least in sure_hits(history):
        left = f"finished requests had left at least {least:,} of this prompt in the cache"
        yield admission_of(history, one), f"{counted(one.reused, 'token')} reused, but {left}{hint}"


def unproven_cache(history: History) -> str | None:
    """Why a server that shows no hit cannot pass. It leaves `cached_tokens` out if it does not count, too."""
    if (
        not history.server
        or history.server.get("has_hits")
        or any(one.reused for one in history.derived(Prefixes).lookups)
    ):
        return None
    sized = history.sees("pools.num_blocks", "pools.block_size")
    if not (hit := next(sure_hits(history, endless_cache=not sized), None)):
        return None
    due = f"request {shown(hit[0].request)} shares {counted(hit[1], 'token')} with a finished one"
    if not history.sees("admitted"):
        return (
            f"{due}, but no reply has cached_tokens, so the cache never hits or is not reported. Start vLLM with "
            "--enable-prompt-tokens-details, or SGLang with --enable-cache-report. For a server without a cache, set "
            "enable_prefix_caching to false"
        )
    if next(sure_hits(history), None):
        return None  # It is a finding.
    return (
        f"{due}, but cached_tokens is always 0, so the cache is broken or too small for this workload. To tell which, "
        "give its block_size and num_gpu_blocks in --extra-engine-args"
    )


_Demand = tuple[tuple[str, int], float, int]
"""A worker, the time at which a request is placed on it, and the most blocks that the request can need."""


def _demands(history: History) -> Iterator[_Demand]:
    for event in history.of("placed") if "preempted" in history.carried else ():
        if (pool := history.pools.get(event["pool"])) is not None:
            tokens = sum(length or 0 for length in history.lengths(history.requests[event["request"]]))
            blocks = (tokens + _DRAFT_TOKENS * pool.get("speculative", 0)) // pool["block_size"] + 1
            yield (event["pool"], event["worker"]), event["t_ms"], blocks


@invariant(
    "preempted.pool preempted.worker placed.pool placed.worker lengths pools.block_size pools.num_blocks",
    gathers=_demands,
)
def preemption_needs_pressure(history: History, demands: list[_Demand]) -> Violations:
    """A worker preempts only if the requests placed on it so far cannot all fit its memory at once."""
    totals: dict[tuple[str, int], list[tuple[float, int]]] = defaultdict(lambda: [(-inf, 0)])
    for worker, t_ms, blocks in sorted(demands):
        totals[worker].append((t_ms, totals[worker][-1][1] + blocks))
    for event in history.of("preempted"):
        steps, memory = totals[event["pool"], event["worker"]], history.setting(event["pool"], "num_blocks")
        _, needed = steps[bisect_right(steps, (event["t_ms"], inf)) - 1]
        if memory is not None and needed <= memory:
            yield event, f"preempted, but all requests so far need {needed} of {memory} blocks"
