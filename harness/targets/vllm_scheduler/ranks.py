"""One of vLLM's schedulers as the driver sees it: calls to it, the length of its passes, and its cache's events."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from harness.engine.timing import Timing
from harness.targets.conversation import Json


@dataclass(frozen=True, slots=True)
class Step:
    """What vLLM did in one pass."""

    batch: list[tuple[int, int, int, bool]]
    """For each request: its prompt's length, the first and the end of the tokens computed, and whether it emits."""
    admitted: list[tuple[str, int]]
    """With the reused tokens."""
    preempted: list[str]
    reserved: list[tuple[str, int]]
    """With the number of blocks to pull."""
    changes: list[Json]
    outputs: list[Json]


class Rank:
    def __init__(self, call: Callable[[Json], Any], pool: str, number: int, timing: Timing) -> None:
        self._call, self._timing = call, timing
        self.pool, self.number = pool, number
        self.place = {"pool": pool, "worker": number}
        self.unfinished: dict[str, int] = {}
        """Each request that vLLM has not ended, with the tokens that it has made here."""
        self._copies: Counter[int] = Counter()

    def ask(self, method: str, *arguments: Any) -> Any:
        return self._call({"pool": self.pool, "rank": self.number, "method": method, "arguments": arguments})

    def end_of(self, step: Step, start: float) -> float:
        """vLLM's batch, priced as the replayer prices its own."""
        prompts = []
        for prompt, first, end, emits in step.batch:
            charged = max(prompt, end - emits) if self._timing.charges_generated else prompt
            if first < charged:
                prompts.append((first, min(end, charged)))
        lengths = [end for _, _, end, emits in step.batch if emits]
        prefill_ms = 0.0
        if prompts and self.pool != "decode":
            before, after = (sum(column) // len(prompts) for column in zip(*prompts, strict=True))
            prefill_ms = self._timing.prefill(len(prompts) * (after - before))
            start += prefill_ms
        if lengths and self.pool != "prefill":
            start += self._timing.decode(sum(lengths), len(lengths), prefill_ms)
        return start

    def cache_events(self, step: Step, *, by_handoff: bool) -> Iterator[Json]:
        """vLLM announces every copy of a block. A log has only the first to come and the last to go."""
        copies = self._copies
        for change in step.changes:
            if change["by_handoff"] != by_handoff:
                continue
            gone = []
            for block in change["removed"]:
                copies[block] -= 1
                if copies[block] <= 0:
                    del copies[block]
                    gone.append(block)
            if gone:
                yield {"kind": "kv_removed", **self.place, "blocks": gone}
            runs = [list(run) for known, run in groupby(change["stored"], lambda at: at[1] in copies) if not known]
            copies.update(block for _, block in change["stored"])
            for run in runs:
                blocks = {"first_block": run[0][0], "blocks": [block for _, block in run]}
                yield {"kind": "kv_stored", "request": change["request"], **self.place, **blocks}
