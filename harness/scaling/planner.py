"""The threshold targets of Dynamo's planner: `throughput`, `latency` and `load`."""

from collections.abc import Mapping, Sequence
from math import floor
from typing import Any

from harness.spec.replay import PoolSpec
from harness.spec.scaling import PlannerConfig, load_keys, side_of


class _Gauge:
    """The last known load of each active rank of one pool."""

    def __init__(self, pool: PoolSpec, config: PlannerConfig) -> None:
        self.side = side_of(pool.name)
        self.gpus = pool.gpus_per_worker
        self.fewest = config.fewest_workers(pool.name)
        self.workers = 0
        self._pool, self._config = pool, config
        self._tokens: dict[tuple[int, int], int] = {}
        self._counted = ["sum_queued_prefill_tokens"] if pool.name != "decode" else []
        self._counted += ["sum_decode_kv_tokens", "sum_queued_decode_kv_tokens"] if pool.name != "prefill" else []

    def read(self, snapshot: Mapping[str, Any]) -> bool:
        """False if only some of the ranks have reported."""
        active = set(snapshot[f"active_{self.side}_ids"])
        self.workers = len(active)
        self._tokens = {rank: tokens for rank, tokens in self._tokens.items() if rank[0] in active}
        for entry in snapshot[f"{self.side}_fpm_snapshots"]:
            self._tokens[entry["worker_id"], entry["dp_rank"]] = sum(entry[name] for name in self._counted)
        return len(self._tokens) in (0, self.workers * self._pool.role.dp_size)

    @property
    def silent(self) -> bool:
        return not self._tokens

    @property
    def step(self) -> int:
        """1 if any rank is busy, -1 if all are slack and one worker would be left, and otherwise 0."""
        if self.silent:
            return 0
        if self._busy_and_slack(max(self._tokens.values()))[0]:
            return 1
        return -int(self.workers > 1 and all(self._busy_and_slack(tokens)[1] for tokens in self._tokens.values()))

    def _busy_and_slack(self, tokens: int) -> tuple[bool, bool]:
        pool, target = self._pool, self._config.optimization_target
        up, down = (getattr(self._config, key) for key in load_keys(pool.name))
        if pool.name == "prefill":
            if target == "load":
                return tokens >= up, tokens <= down
            if pool.rank.max_model_len is None:
                return False, False
            contexts = tokens / pool.rank.max_model_len
            return (contexts >= 0.1, not tokens) if target == "latency" else (contexts >= 1, contexts < 0.1)
        # One rank's tokens against the memory of all the worker's ranks, as Dynamo has it.
        use = tokens / (pool.rank.num_gpu_blocks * pool.rank.block_tokens * pool.role.dp_size)
        if target == "load":
            return use >= up / 100, use <= down / 100
        return (use > 0.4, use < 0.1) if target == "latency" else (use > 1, use < 0.6)


class ThresholdPlanner:
    def __init__(self, config: PlannerConfig, pools: Sequence[PoolSpec]) -> None:
        self._interval_ms = config.load_adjustment_interval_seconds * 1000.0
        self._budget = config.max_gpu_budget
        self._gauges = [_Gauge(pool, config) for pool in pools]

    def initial_tick_ms(self) -> float:
        return self._interval_ms

    def on_tick(self, snapshot: dict[str, Any]) -> Mapping[str, Any]:
        gauges = self._gauges
        informed = False not in [gauge.read(snapshot) for gauge in gauges]
        steps = [gauge.step if informed else 0 for gauge in gauges]
        answer = {"target_prefill": None, "target_decode": None, "next_tick_ms": snapshot["now_ms"] + self._interval_ms}
        # A lone pool is held to the budget only when it moves; a pair, whenever it has reported.
        acts = any(steps) if len(gauges) == 1 else informed and not all(gauge.silent for gauge in gauges)
        acts |= any(gauge.workers < gauge.fewest for gauge in gauges)
        if acts and not any(snapshot[f"starting_{gauge.side}_count"] for gauge in gauges):
            wishes = [max(gauge.workers + step, gauge.fewest) for gauge, step in zip(gauges, steps, strict=True)]
            targets = self._affordable(wishes)
            answer |= {f"target_{gauge.side}": target for gauge, target in zip(gauges, targets, strict=True)}
        return answer

    def _affordable(self, wishes: list[int]) -> list[int]:
        """Over the budget, prefill shrinks in proportion, and the last pool gets all that is left."""
        cost = sum(wish * gauge.gpus for wish, gauge in zip(wishes, self._gauges, strict=True))
        if not 0 <= self._budget < cost:
            return wishes
        first, last = self._gauges[0], self._gauges[-1]
        if first is last:
            return [self._budget // last.gpus]
        room = (self._budget - last.fewest * last.gpus) // first.gpus
        prefill = max(min(floor(wishes[0] * (self._budget / cost)), room), first.fewest)
        return [prefill, (self._budget - prefill * first.gpus) // last.gpus]
