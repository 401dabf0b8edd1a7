"""These check the blocks that each worker reports as stored and evicted."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from harness.checks.history import History, Worker, worker_of
from harness.checks.invariants.rule import Violations, in_order, invariant
from harness.checks.verdict import shown
from harness.events.log import Event
from harness.util.formatting import counted

KV_EVENTS = "kv_stored.pool kv_stored.worker kv_stored.blocks kv_removed.pool kv_removed.worker kv_removed.blocks"


def _follow_caches(history: History) -> Iterator[tuple[str, Event, str]]:
    """Yield each fault in the workers' KV events, with the rule that it breaks. One reading serves three rules."""
    caches: dict[Worker, set[int]] = defaultdict(set)
    for _, instant in groupby(history.of("kv_stored", "kv_removed", "worker_lost"), itemgetter("t_ms")):
        last_store = {}
        for event in instant:
            cache, blocks = caches[worker := worker_of(event)], event.get("blocks", [])
            if event["kind"] == "kv_stored":
                if not cache.isdisjoint(blocks):
                    had = shown([block for block in blocks if block in cache])
                    yield "stored-once", event, f"the worker already has the blocks {had}"
                elif len(set(blocks)) < len(blocks):
                    yield "stored-once", event, "one event stores a block twice"
                cache.update(blocks)
                last_store[worker] = event
            elif event["kind"] == "kv_removed":
                if not cache.issuperset(blocks):
                    lacked = shown([block for block in blocks if block not in cache])
                    yield "removed-was-stored", event, f"the worker does not have the blocks {lacked}"
                elif len(set(blocks)) < len(blocks):
                    yield "removed-was-stored", event, "one event removes a block twice"
                cache.difference_update(blocks)
            else:
                cache.clear()
        for worker, event in last_store.items():
            capacity = history.setting(event["pool"], "num_blocks")
            if capacity is not None and (held := len(caches[worker])) > capacity:
                yield "cache-capacity", event, f"the worker has {held} blocks, and memory for {capacity}"


def _broken_rules(history: History) -> set[str]:
    return {rule for rule, _, _ in _follow_caches(history)}


def _faults(history: History, rule: str) -> Violations:
    faults = _follow_caches(history) if rule in history.derived(_broken_rules) else ()
    return ((event, message) for broken, event, message in faults if broken == rule)


@invariant(KV_EVENTS, across=True)
def stored_once(history: History) -> Violations:
    """A worker does not store a block that it already has."""
    return _faults(history, "stored-once")


@invariant(KV_EVENTS, across=True)
def removed_was_stored(history: History) -> Violations:
    """A worker removes only blocks that it has."""
    return _faults(history, "removed-was-stored")


@invariant(f"{KV_EVENTS} pools.num_blocks", across=True)
def cache_capacity(history: History) -> Violations:
    """After each instant, a worker has no more blocks than its memory holds."""
    return _faults(history, "cache-capacity")


@invariant("arrived.blocks arrived.input_length pools.block_size")
def prompt_blocks(history: History) -> Violations:
    """An arrival names each full block of its prompt, and no two alike."""
    size = history.setting(history.first_pool, "block_size")
    for event in history.of("arrived") if size else ():
        named, due = len(event["blocks"]), event["input_length"] // size
        if named != due:
            yield event, f"it names {counted(named, 'block')}, but the prompt has {due}"
        elif len(set(event["blocks"])) < named:
            yield event, "two blocks of the prompt have one name"


@invariant(
    "kv_stored.pool kv_stored.first_block kv_stored.blocks pools.block_size "
    "arrived.blocks arrived.input_length arrived.requested_output_length"
)
def stores_own_blocks(history: History) -> Violations:
    """A request stores the blocks of its own prompt, each at its position, and nothing beyond its output."""
    for event in history.of("kv_stored"):
        arrival, size = (
            history.requests[event["request"]].first("arrived"),
            history.setting(event["pool"], "block_size"),
        )
        if arrival is None or size is None:
            continue
        start, end = event["first_block"], event["first_block"] + len(event["blocks"])
        prompt = arrival["blocks"][start:end]
        wanted = arrival["requested_output_length"]
        full = (arrival["input_length"] + (min(wanted, 1) if event["pool"] == "prefill" else wanted)) // size
        if event["blocks"][: len(prompt)] != prompt:
            yield event, f"from block {start} it stores {shown(event['blocks'])}, but the prompt has {shown(prompt)}"
        elif (beyond := event["blocks"][len(prompt) :]) and not set(beyond).isdisjoint(arrival["blocks"]):
            yield event, "it stores a block of the prompt at a position beyond the prompt"
        elif end > full:
            yield event, f"it stores block {end - 1}, but the request fills only {counted(full, 'block')} here"


@invariant("kv_stored.pool admitted.pool", applies=lambda history: not history.server)
def store_needs_admission(history: History) -> Violations:
    """A worker that computes a prompt stores nothing of it before admitting it."""
    for pool in ("agg", "prefill"):
        yield from in_order(history, f"admitted on {pool}", f"kv_stored on {pool}")


@invariant("kv_stored.pool pools.prefix_caching pools.engine_type")
def store_needs_caching(history: History) -> Violations:
    """With prefix caching off nothing is stored, except on Dynamo's SGLang, which announces the blocks in use."""
    uncached = (name for name, pool in history.pools.items() if not pool["prefix_caching"])
    silent = {name for name in uncached if not history.quirks(name).stores_without_caching}
    for event in history.of("kv_stored") if silent else ():
        if event["pool"] in silent:
            yield event, "blocks are stored although prefix caching is off"


@invariant("wrong_kv", applies=lambda history: history.sees("wrong_kv"))
def own_kv(history: History) -> Violations:
    """No pass reads or writes a block that is free, or that holds another request's KV."""
    for event in history.of("wrong_kv"):
        reason = f": {shown(event['reason'])}" if "reason" in event else ""
        yield event, f"a pass used KV that is not the request's{reason}"
