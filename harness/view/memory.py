"""What a log shows of KV memory. No event has the blocks in use, so these are what requests need and what is cached."""

from collections import defaultdict
from typing import NamedTuple

from harness.checks.history import History, RequestHistory, Worker, worker_of

Steps = list[tuple[float, int]]
"""Times, each with the value from then on."""

_LETS_GO = {"source_released": "prefill", "source_canceled": "prefill", "destination_canceled": "decode"}


class Hold(NamedTuple):
    """An interval in which a request holds memory in a pool."""

    pool: str
    start_ms: float
    end_ms: float
    prompt_tokens: int
    output_tokens: int
    """The most that it adds there."""


def shows_holds(history: History) -> bool:
    handoff = ("admitted.pool", "destination_reserved", "source_released") if history.may_hand_off else ()
    return history.sees("arrived.input_length", "admitted", "terminal", *handoff)


def holds(req: RequestHistory, end_ms: float) -> list[Hold]:
    prompt = req.value("arrived", "input_length") or 0
    output = req.value("terminal", "output_length")
    if output is None:
        output = req.value("arrived", "requested_output_length") or 0
    since: dict[str, float] = {}
    ended: list[tuple[str, float, float]] = []
    for event in req.events:
        kind, now = event["kind"], event["t_ms"]
        if kind in ("admitted", "destination_reserved"):
            since.setdefault(event.get("pool", "agg" if kind == "admitted" else "decode"), now)
        elif kind == "terminal":
            # Either side of a handoff may let go after its request has ended.
            later = [pool for step, pool in _LETS_GO.items() if step in req.positions]
            ended += [(pool, since.pop(pool), now) for pool in list(since) if pool not in later]
        elif (freed := event.get("pool", "agg") if kind == "preempted" else _LETS_GO.get(kind, "")) in since:
            ended.append((freed, since.pop(freed), now))
    ended += [(pool, start_ms, end_ms) for pool, start_ms in since.items()]
    return [Hold(pool, start, end, prompt, 0 if pool == "prefill" else output) for pool, start, end in ended]


def ranks(history: History, pool: str) -> Steps:
    """How many of the pool's ranks are up, draining ones too. Empty if the header does not say."""
    workers = history.setting(pool, "workers")
    if workers is None:
        return []
    steps = [(0.0, workers * (history.setting(pool, "dp_size") or 1))]
    for event in history.of("worker_ready", "worker_removed"):
        if event.get("pool") == pool:
            steps.append((event["t_ms"], steps[-1][1] + (1 if event["kind"] == "worker_ready" else -1)))
    return steps


def cached_tokens(history: History, pool: str) -> Steps:
    """The tokens in findable blocks, whether or not a request uses them. Empty if the log does not show them."""
    size = history.setting(pool, "block_size")
    fields = (f"{kind}.{name}" for kind in ("kv_stored", "kv_removed") for name in ("pool", "worker", "blocks"))
    if size is None or not history.sees(*fields):
        return []
    caches: dict[Worker, set[int]] = defaultdict(set)
    steps = [(0.0, 0)]
    for event in history.of("kv_stored", "kv_removed", "worker_lost", "worker_removed"):
        if event.get("pool") != pool:
            continue
        cache = caches[worker_of(event)]
        before = len(cache)
        if event["kind"] == "kv_stored":
            cache.update(event["blocks"])
        elif event["kind"] == "kv_removed":
            cache.difference_update(event["blocks"])
        else:
            cache.clear()
        steps.append((event["t_ms"], steps[-1][1] + (len(cache) - before) * size))
    return steps
