"""What `EngineCore` and the drivers offer a rule set, beyond what Dynamo's rules use."""

from dataclasses import replace

import pytest

import harness
from harness import rule_sets
from harness.engine.batch import Batch, Pass
from harness.engine.core import EngineCore
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import State
from harness.engine.vllm.dynamo import DynamoVllm
from harness.engine.vllm.kv_cache_manager import KvCacheManager, VllmRunningQueue
from tests.builders import FLAT, aggregated, column, disaggregated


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
            # Under asynchronous scheduling, a token that is still due counts.
            end = max(sequence.num_tokens, sequence.num_computed_tokens + 1)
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
        self.cache.free(sequence)


class Asynchronous(Literal):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.async_scheduling = True


class ReservesWhileScheduling(DynamoVllm):
    def between_passes(self):
        return None

    def has_waiting(self):
        return bool(self.waiting or (self.prealloc_queue and not self.prealloc_blocked))

    def schedule(self):
        batch = super().schedule()
        batch.reserved += iter(self.try_reserve, None)
        return batch


@pytest.fixture
def use(monkeypatch):
    def install(scheduler):
        plain = rule_sets.Rules("", "vllm", "", 1).forecast
        row = replace(rule_sets.find_rules("vllm"), scheduler=f"{__name__}:{scheduler.__name__}", forecast=plain)
        monkeypatch.setattr(rule_sets, "RULE_SETS", (row,))

    return install


def test_rules_that_know_nothing_of_fast_forward_get_it(use, monkeypatch):
    use(Literal)
    spec = aggregated([(0, 8, 200), (51, 8, 100)], num_gpu_blocks=128)
    steps, step = [], EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda core, tick: steps.append(tick) or step(core, tick))
    assert column(spec, "terminal_time_ms") == [420, 262]
    assert len(steps) == 2
    assert column(spec | {"capture": {"tokens": True}}, "terminal_time_ms") == [420, 262]


@pytest.mark.parametrize(("scheduler", "start_ms"), [(Literal, 12), (Asynchronous, 14)])
def test_under_asynchronous_scheduling_an_arrival_waits_one_pass_more(use, scheduler, start_ms):
    use(scheduler)
    spec = aggregated([(0, 8, 4), (5, 8, 1)])
    assert column(spec, "first_admit_ms") == [0, start_ms]
    assert column(spec, "output_length") == [4, 1]


def test_rules_may_reserve_while_they_schedule(use):
    """The last two handoffs come at 20 ms, during a pass that lasts from 18 to 25 ms."""
    spec = disaggregated([(0, 8, 20), (5, 4, 2), (5, 4, 2)], decode={"timing_model": FLAT | {"decode_ms": 7}})

    def reservations():
        log = harness.replay(spec).log
        assert harness.check(log)
        return [event["t_ms"] for event in log.events if event["kind"] == "destination_reserved"]

    one_a_pass = reservations()
    use(ReservesWhileScheduling)
    assert (one_a_pass, reservations()) == ([10, 25, 32], [10, 25, 25])
