"""What `EngineCore` and the drivers offer a rule set, beyond what Dynamo's rules use."""

from dataclasses import replace
from pkgutil import resolve_name

import pytest

from harness import rule_sets
from harness.engine.batch import Batch, Pass
from harness.engine.core import EngineCore
from harness.engine.polling import PollingScheduler
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import State
from harness.engine.vllm.kv_cache_manager import KvCacheManager, VllmRunningQueue
from tests.builders import aggregated, column


class Literal(Scheduler):
    """Runs every request at once, and treats the running queue as a plain list. Memory must not run out."""

    def __init__(self, pool, scheduler_id, report):
        super().__init__(pool, scheduler_id, report)
        self.cache = KvCacheManager(pool.rank, report.per_token, self.kv_events)
        self.running = VllmRunningQueue(pool.rank, self.cache.block_pool)

    def schedule(self):
        batch = Batch()
        while self.waiting:
            sequence = self.waiting.popleft()
            sequence.state = State.RUNNING
            self.running.append(sequence)
            batch.admitted.append((sequence, 0))
        for sequence in self.running:
            end = sequence.num_tokens
            if end < sequence.limit:
                self.cache.allocate_slots(sequence, end, [])
                batch.scheduled[sequence] = (sequence.num_computed_tokens, end)
                batch.sampled.append(sequence)
                sequence.num_computed_tokens = end
        return batch

    def update_from_output(self, batch):
        result = Pass(batch)
        for sequence in batch.sampled:
            sequence.emit(self.running.tick)
            if sequence.num_tokens == sequence.limit:
                self.complete(sequence)
            if sequence.status or sequence.generated == 1:
                result.outputs.append(sequence)
        self.running.remove_ended()
        return result

    def free(self, sequence):
        self.cache.free(sequence, sequence.num_computed_tokens)


@pytest.fixture
def use(monkeypatch):
    def install(scheduler):
        plain = rule_sets.Rules("", "vllm", "", 1).forecast
        row = replace(
            rule_sets.find_rules("vllm", "dynamo-1.5"), scheduler=f"{__name__}:{scheduler.__name__}", forecast=plain
        )
        monkeypatch.setattr(rule_sets, "RULE_SETS", (row,))

    return install


@pytest.mark.parametrize("rules", rule_sets.RULE_SETS, ids=lambda rules: f"{rules.name}-{rules.engine_type}")
def test_a_row_says_whether_its_scheduler_polls(rules):
    assert issubclass(resolve_name(rules.scheduler), PollingScheduler) == rules.polls


def test_rules_that_know_nothing_of_fast_forward_get_it(use, monkeypatch):
    use(Literal)
    spec = aggregated([(0, 8, 200), (51, 8, 100)], num_gpu_blocks=128)
    steps, step = [], EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda core, tick, now: steps.append(tick) or step(core, tick, now))
    assert column(spec, "terminal_time_ms") == [420, 262]
    assert len(steps) == 2
    assert column(spec | {"capture": {"tokens": True}}, "terminal_time_ms") == [420, 262]
