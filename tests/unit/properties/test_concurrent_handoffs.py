"""Concurrent handoffs in orders that no clock would give, on workers with little memory."""

import pytest
from hypothesis import Phase as HypothesisPhase
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from harness.engine.core import EngineCore
from harness.engine.sequence import State
from harness.handoff.coordinator import STOP_FACTS
from harness.handoff.protocol import Phase
from tests.builders import disaggregated
from tests.oracles.parity.support import seeded
from tests.unit.properties.cluster import Cluster
from tests.unit.properties.support import every_engine_and_mode

BLOCK = 4
SETTINGS = settings(seeded(25), stateful_step_count=40)

pools = st.sampled_from(["prefill", "decode"])
picks = st.integers(0, 11)
requests = st.tuples(st.integers(1, 16), st.integers(0, 10), st.integers(0, 1), st.integers(0, 4))
"""Prompt, output, and which of two common prefixes it has for how many blocks. Each fits alone in 8 blocks."""


class ConcurrentHandoffs(RuleBasedStateMachine):
    def __init__(self, engine, mode):
        super().__init__()
        self.engine, self.mode, self.cluster = engine, mode, None

    @initialize(
        blocks=st.integers(8, 12),
        slots=st.sampled_from([8, 2, 1]),
        chunk=st.sampled_from([64, 8]),
        caching=st.booleans(),
    )
    def start(self, blocks, slots, chunk, caching):
        self.caching = caching
        rank = {"num_gpu_blocks": blocks, "max_num_seqs": slots, "enable_prefix_caching": caching}
        rank |= (
            {"sglang": {"chunked_prefill_size": chunk}}
            if self.engine == "sglang"
            else {"max_num_batched_tokens": chunk}
        )
        self.cluster = Cluster(
            disaggregated([(0, 1, 1)], backend=self.engine, kv_transfer_timing_mode=self.mode, **rank)
        )

    def picked(self, pick, wanted):
        found = [handoff for handoff in self.cluster.handoffs if wanted(handoff)]
        return [found[pick % len(found)]] if found else []

    @rule(batch=st.lists(requests, min_size=1, max_size=3))
    def arrive(self, batch):
        for prompt, output, prefix, blocks in batch:
            shared = min(blocks, prompt // BLOCK)
            self.cluster.arrive(prompt, output, [(prefix, shared)] if shared else [])

    @rule(pick=picks, steps=st.integers(1, 6))
    def one_handoff_goes_ahead(self, pick, steps):
        for handoff in self.picked(pick, lambda handoff: handoff.queue):
            for _ in range(steps):
                if handoff.queue:
                    handoff.queue.popleft()()

    @rule(pool=pools)
    def one_worker_goes_ahead(self, pool):
        self.cluster.run_pass(pool)

    @rule(turns=st.integers(1, 12))
    def all_go_ahead(self, turns):
        for _ in range(turns):
            self.cluster.turn()
            self.blocks_are_accounted_for()

    @rule(pick=picks)
    def messages_come_again(self, pick):
        for handoff in self.picked(pick, lambda handoff: handoff.heard):
            phase = handoff.coordinator.phase
            assert not any(message() for message in reversed(handoff.heard))
            assert handoff.coordinator.phase is phase

    @rule(pick=picks, fault=st.sampled_from([*sorted(STOP_FACTS), "disconnect", "prefill", "decode"]))
    def fault_strikes(self, pick, fault):
        for handoff in self.picked(pick, lambda handoff: not handoff.endings):
            if fault in STOP_FACTS:
                self.cluster.stop(handoff, fault)
            elif fault == "disconnect":
                self.cluster.abort_all([handoff])
            else:
                self.cluster.kill(fault)

    @invariant()
    def blocks_are_accounted_for(self):
        for rank in self.cluster.ranks.values():
            held = [sequence.blocks for sequence in rank.requests]
            fewest = max(held, default=0) if self.caching else sum(held)
            assert fewest <= rank.used_blocks <= min(sum(held), rank.scheduler.num_blocks)

    @invariant()
    def the_kv_is_always_somewhere(self):
        for handoff in self.cluster.handoffs:
            if not handoff.disturbed and handoff.coordinator.phase in (Phase.STARTING, Phase.TRANSFERRING):
                assert (handoff.source.state, handoff.destination.state) == (State.HELD, State.RESERVED)
            if handoff.endings:
                assert handoff.source not in self.cluster.ranks["prefill"].requests

    def teardown(self):
        if self.cluster is None:
            return
        # This runs after a failure too, and must not bury it under its consequences.
        self.blocks_are_accounted_for()
        self.cluster.settle(self.blocks_are_accounted_for)
        # SGLang keeps a page in hand when it admits.
        room = (self.cluster.ranks["decode"].scheduler.num_blocks - (self.engine == "sglang")) * BLOCK
        self.cluster.arrive(room - 2, 1)
        self.cluster.settle(self.blocks_are_accounted_for)
        assert [(rank.used_blocks, rank.requests) for rank in self.cluster.ranks.values()] == [(0, {})] * 2
        for handoff in self.cluster.handoffs:
            self.check_end(handoff)

    def check_end(self, handoff):
        destination = handoff.destination
        assert handoff.endings == 1
        assert handoff.completions <= 1
        assert handoff.source.generated <= 1
        assert destination.num_tokens <= destination.limit
        if not handoff.disturbed:
            assert (handoff.coordinator.phase, handoff.completions) == (Phase.SUCCEEDED, 1)
            assert destination.num_tokens == destination.limit
            if self.mode == "full_prompt":
                assert handoff.moved_tokens == destination.prompt_length
            else:
                assert handoff.moved_tokens in range(0, destination.prompt_length + BLOCK, BLOCK)


@every_engine_and_mode
def test_concurrent_handoffs(cell):
    run_state_machine_as_test(lambda: ConcurrentHandoffs(*cell), settings=SETTINGS)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("leaky", [State.RESERVED, State.HELD, State.RUNNING], ids=["reserved", "held", "running"])
def test_the_machine_finds_a_cancel_that_leaks(engine, leaky, monkeypatch):
    cancel = EngineCore.cancel

    def leak(rank, sequence):
        if sequence.state != leaky:
            return cancel(rank, sequence)
        with monkeypatch.context() as patch:
            patch.setattr(rank.scheduler, "free", lambda sequence: None)
            return cancel(rank, sequence)

    monkeypatch.setattr(EngineCore, "cancel", leak)
    until_found = settings(SETTINGS, max_examples=1000, phases=[HypothesisPhase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match="used_blocks"):
        run_state_machine_as_test(lambda: ConcurrentHandoffs(engine, "full_prompt"), settings=until_found)
