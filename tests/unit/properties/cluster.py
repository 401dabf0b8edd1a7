"""A driver of real schedulers and coordinators that has no clock: its caller chooses what happens next."""

from collections import deque
from functools import partial

from harness.engine.pricing import make_timing
from harness.engine.ranks import make_ranks
from harness.engine.scheduler import ReportOptions
from harness.engine.sequence import ENDLESS, Sequence, State
from harness.handoff.coordinator import Coordinator
from harness.handoff.protocol import Action, Fact, Order, Outcome
from harness.handoff.transfer import TransferCost
from harness.workload.scenario import load_scenario


class Handoff:
    def __init__(self, number, order, prompt, output, shared):
        """`shared` is the path of the blocks that others may have too."""
        self.coordinator = Coordinator(order)
        path = [*shared, (100 + number, ENDLESS)]
        self.source = Sequence(f"r{number}", prompt, min(output, 1), path, owner=self)
        self.destination = Sequence(f"r{number}", prompt, output, path, owner=self)
        self.queue = deque()
        """What is on its way, in order: actions to the workers, outcomes and facts to the coordinator."""
        self.heard = []
        self.disturbed = False
        self.endings = 0
        self.completions = 0
        self.moved_tokens = None


class Cluster:
    """One prefill and one decode worker."""

    def __init__(self, spec):
        self.spec = load_scenario(spec).spec
        self.cost = TransferCost.of(self.spec)
        self.ranks = {pool.name: self._new_rank(pool) for pool in self.spec.pools}
        self.handoffs = []
        self._ticks = dict.fromkeys(self.ranks, 0)

    def _new_rank(self, pool):
        return make_ranks(pool, 0, make_timing(pool.rank), ReportOptions(per_token=True))[0]

    def arrive(self, prompt, output, shared=()):
        handoff = Handoff(len(self.handoffs), Order.of(self.spec.pools[0].rank.rule_set), prompt, output, shared)
        self.handoffs.append(handoff)
        self.tell(handoff, handoff.coordinator.start)
        return handoff

    def tell(self, handoff, message):
        handoff.heard.append(message)
        handoff.queue += (partial(self._carry_out, handoff, *issued) for issued in message())

    def _send(self, handoff, hear, *contents):
        handoff.queue.append(partial(self.tell, handoff, partial(hear, *contents)))

    def _fact(self, handoff, fact):
        self._send(handoff, handoff.coordinator.on_fact, fact)

    def _carry_out(self, handoff, number, action):
        if action is Action.COMPLETE:
            handoff.endings += 1
            return
        outcome, effects = self._apply(handoff, action)
        self._send(handoff, handoff.coordinator.on_outcome, number, outcome)
        if action is Action.START_TRANSFER:
            self._fact(handoff, Fact.TRANSFER_COMPLETED)
        self._report(effects)

    def _apply(self, handoff, action):
        prefill, decode = self.ranks.values()
        match action:
            case Action.SUBMIT_PREFILL:
                prefill.add(handoff.source)
                return Outcome.SUBMITTED, None
            case Action.RESERVE_DESTINATION:
                effects = decode.add_handoff(handoff.destination, in_pass=False)
                return Outcome.ACCEPTED if effects else Outcome.FAILED, effects
            case Action.START_TRANSFER:
                handoff.moved_tokens = self.cost.tokens(
                    handoff.source.prompt_length, handoff.destination.missing_tokens
                )
                return Outcome.SCHEDULED, None
            case Action.ACTIVATE_DESTINATION:
                effects = decode.activate(handoff.destination)
                return Outcome.APPLIED if effects else Outcome.FAILED, effects
            case Action.RELEASE_SOURCE:
                applied = prefill.release(handoff.source)
            case Action.CANCEL_SOURCE:
                applied = prefill.cancel(handoff.source)
            case Action.CANCEL_DESTINATION:
                applied = decode.cancel(handoff.destination)
        return Outcome.APPLIED if applied else Outcome.NOOP, applied

    def _report(self, effects):
        sequence = effects and effects.reserved
        if sequence:
            self._fact(sequence.owner, Fact.DESTINATION_RESERVED)
        return bool(sequence)

    def run_pass(self, pool):
        """False if nothing came of it."""
        rank = self.ranks[pool]
        if not rank.has_work:
            return False
        result = rank.step(self._ticks[pool], 0.0)
        self._ticks[pool] += not result.batch.is_empty
        for sequence in result.outputs:
            if sequence.state == State.HELD:
                self._fact(sequence.owner, Fact.SOURCE_HELD)
            elif sequence.status:
                assert (pool, sequence.status) == ("decode", "completed"), sequence.reason
                sequence.owner.completions += 1
        return self._report(rank.end_pass()) or not result.batch.is_empty

    def stop(self, handoff, fact):
        handoff.disturbed |= not handoff.coordinator.done
        self.tell(handoff, partial(handoff.coordinator.on_fact, fact))

    def abort(self, handoff):
        """The session ends without the coordinator, and each side cancels its own half."""
        handoff.disturbed = True
        handoff.queue.clear()
        handoff.heard.clear()
        handoff.endings = 1
        self.ranks["prefill"].cancel(handoff.source)
        self._report(self.ranks["decode"].cancel(handoff.destination))

    def abort_all(self, handoffs):
        for handoff in handoffs:
            self.abort(handoff)

    def kill(self, pool):
        lost = list(self.ranks[pool].requests)
        for sequence in lost:
            sequence.state = State.ABSENT
        self.ranks[pool] = self._new_rank(next(spec for spec in self.spec.pools if spec.name == pool))
        self.abort_all(sequence.owner for sequence in lost)

    def turn(self):
        """Everything takes one step. False if nothing could."""
        busy = [handoff for handoff in self.handoffs if handoff.queue]
        for handoff in busy:
            handoff.queue.popleft()()
        return any([bool(busy), *map(self.run_pass, self.ranks)])

    def settle(self, check):
        for _ in range(10_000):
            check()
            if not self.turn() and not any(rank.break_deadlock() for rank in self.ranks.values()):
                return
        raise AssertionError("the cluster never comes to rest")
