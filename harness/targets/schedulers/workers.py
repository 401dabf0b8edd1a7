"""What the driver keeps of each real scheduler: the length of its passes, when it rests, and what it has cached."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from math import inf

from harness.engine.batch import Batch
from harness.engine.pricing import pricing_for
from harness.engine.sequence import Sequence
from harness.engine.timing import Timing
from harness.process.rpc import Json
from harness.spec.replay import PoolSpec
from harness.targets.schedulers.remote import RemoteScheduler
from harness.targets.schedulers.runner_protocol import KvChange, Step

_QUIET_TURNS = 2
_SIGNS_OF_LIFE = frozenset({"prefills", "sampled", "admitted", "preempted", "notices", "outputs"})

BlockNames = Callable[[str, int, int], list[int]]
"""The log's names for a request's blocks, from a first to an end position."""


class Rank:
    def __init__(self, scheduler: RemoteScheduler, pool: PoolSpec, number: int, timing: Timing) -> None:
        self.scheduler, self.pool, self.number = scheduler, pool.name, number
        self.place: Json = {"pool": pool.name, "worker": number}
        self.timer_ms = inf
        self._quiet_turns = _QUIET_TURNS
        self._timing = timing
        self._price = pricing_for(pool.rank.rule_set, timing)
        self._batches = deque([Batch()] if pool.rank.is_async else [])
        self._unannounced: list[KvChange] = []
        self._name_of: dict[int | str, int] = {}
        self._copies: Counter[int] = Counter()

    @property
    def is_awake(self) -> bool:
        return self._quiet_turns < _QUIET_TURNS

    def wake(self) -> None:
        self._quiet_turns = 0

    def choose(self, now: float) -> tuple[Step, float]:
        """Start a turn. Return what was decided, and when the oldest batch ends."""
        step, chosen = self.scheduler.choose(now), Batch()
        for first, end, samples in step.get("prefills", ()):
            chosen.scheduled[sequence := Sequence("", 0, 0, [])] = (first, end)
            chosen.sampled += [sequence] * samples
        chosen.num_decodes, chosen.context = step.get("sampled", 0), step.get("context", 0)
        self._batches.append(chosen)
        batch = self._batches[0]
        self._quiet_turns = 0 if batch.computes else self._quiet_turns + 1
        self._take(step)
        self._price(batch, self._timing, self.pool)
        return step, (now + batch.prefill_ms) + batch.decode_ms

    def deliver(self, now: float) -> tuple[Step, list[KvChange]]:
        """End a turn. The changes of a batch that is about to run are announced when it ends."""
        step = self.scheduler.deliver(now)
        self._take(step)
        self.timer_ms = step.get("timer_ms", inf)
        if not self._batches.popleft().computes and any(batch.computes for batch in self._batches):
            return step, []
        changes, self._unannounced = self._unannounced, []
        return step, changes

    def _take(self, step: Step) -> None:
        self._unannounced += step.get("kv", ())
        if any(value for key, value in step.items() if key in _SIGNS_OF_LIFE):
            self.wake()

    def kv_events(self, changes: list[KvChange], names: BlockNames) -> Iterator[Json]:
        """Keep only the first copy of a block to come, and the last to go."""
        copies = self._copies
        for change in changes:
            gone = []
            for key in change.get("removed", ()):
                name = self._name_of.get(key, -1)  # A block that was never stored is for the checks to find.
                copies[name] -= 1
                if copies[name] <= 0:
                    del copies[name]
                    gone.append(name)
            if gone:
                yield {"kind": "kv_removed", **self.place, "blocks": gone}
            if keys := change.get("stored"):
                request, first = change["request"], change["first_block"]
                stored = names(request, first, first + len(keys))
                self._name_of.update(zip(keys, stored, strict=True))
                runs = groupby(enumerate(stored, start=first), lambda block: block[1] in copies)
                for run in [list(run) for is_known, run in runs if not is_known]:
                    blocks = {"first_block": run[0][0], "blocks": [name for _, name in run]}
                    yield {"kind": "kv_stored", "request": request, **self.place, **blocks}
                copies.update(stored)


@dataclass(slots=True, eq=False)
class Worker:
    """Ranks that pass in lockstep."""

    pool: PoolSpec
    number: int
    ranks: list[Rank]
    in_pass: list[Rank] = field(default_factory=list)
    end_ms: float = inf
    """Of the pass under way."""
    silent_turns: int = 0
    """Since its last output or timer."""
