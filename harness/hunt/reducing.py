"""Delta debugging of a spec: fewer requests, then fewer settings, then smaller numbers."""

import json
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from itertools import combinations
from typing import Any, TypeVar

from harness.hunt.documents import DROP, Json, changed, fields, trimmed, value_at, with_requests
from harness.spec.wording import FieldPath

T = TypeVar("T")

_FEW = 16
# Without these a spec is invalid, or about another engine.
_KEPT = {
    "topology", "kind", "workers", "prefill", "decode", "initial_workers", "engine", "rank", "backend", "provider",
    "requests", "id", "arrival_time_ms", "input_tokens", "output_tokens", "request_id", "request", "state", "message",
    "pool", "steps", "at_ms", "type", "prefill_ms", "decode_ms",
}  # fmt: skip
# Their defaults are large, and would keep the prompts long.
_UNITS = ("block_size", "trace_block_size")
_LEAST = {
    "initial_workers": 1, "dp_size": 1, "target_prefill": 1, "target_decode": 1, "output_tokens": 1, "input_tokens": 1,
    "arrival_time_ms": 0, "delay_ms": 0, "at_ms": 0, "num_gpu_blocks": 1, "max_num_seqs": 1, "max_in_flight": 1,
    "max_num_batched_tokens": 1, "max_model_len": 1, "max_sim_time_ms": 0,
}  # fmt: skip
_SPECULATION, _MOST_DRAFTS = ("aic_nextn", "aic_nextn_accept_rates"), 5
_SIZES = ("input_tokens", "output_tokens", "num_gpu_blocks", "max_model_len")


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
        if workers := self.spec["topology"].get("decode"):
            self.attempt(self.spec | {"topology": {"kind": "aggregated", "workers": workers}})
        # Speculation often matters only because it makes a request need memory sooner, as more output would.
        if drafts := [(path, DROP) for path, _ in fields(self.spec) if path[-1] in _SPECULATION]:
            longer = [(path, tokens + _MOST_DRAFTS) for path, tokens in self._numbers("output_tokens")]
            self.attempt(changed(self.spec, [*drafts, *longer]))

    def _smaller_clusters(self) -> Iterator[Json]:
        """Some requests only take other workers' turns, or fill a cache. They can go only with those, or that room."""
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
        for keys in (("play_id", "dependencies"), ("session_id", "turn_index"), ("metadata",), ("hash_ids",)):
            self.attempt(changed(self.spec, [(path, DROP) for path, _ in fields(self.spec) if path[-1] in keys]))
        spec = self.spec
        paths = [path for path, _ in fields(spec) if path[-1] not in _KEPT and path[-1] not in _UNITS]

        def keeping(kept: list[FieldPath]) -> Json:
            left = set(kept)
            return changed(spec, [(path, DROP) for path in paths if path not in left])

        self._drop(paths, keeping)

    def _numbers(self, *keys: str) -> Iterator[tuple[FieldPath, float]]:
        return (
            (path, value) for path, value in fields(self.spec) if path[-1] in keys and value and "metadata" not in path
        )

    def _halve(self, *keys: str) -> None:
        """All together, as one of them alone often cannot go down."""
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
        for path, _ in list(self._numbers(*_UNITS)):
            self.attempt(changed(self.spec, [(path, DROP)]))
        prompts = [(path, ids) for path, ids in fields(self.spec) if path[-1] == "hash_ids"]
        numbers = {old: new for new, old in enumerate(dict.fromkeys(i for _, ids in prompts for i in ids), start=1)}
        self.attempt(changed(self.spec, [(path, [numbers[i] for i in ids]) for path, ids in prompts]))
