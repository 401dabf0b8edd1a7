"""A prefill and a decode worker joined in memory, on a clock that the test moves."""

from math import inf
from uuid import UUID

from harness.engine.pricing import make_timing
from harness.engine.ranks import make_ranks
from harness.engine.scheduler import ReportOptions
from harness.handoff import frames
from harness.handoff.protocol import Order
from harness.handoff.transfer import TransferCost
from harness.replayer.recorder import Recorder
from harness.rule_sets import find_rules
from harness.targets.live.control import HalfJob, HandoffSettings, Job
from harness.targets.live.io_loop import Clock
from harness.targets.live.journal import InFlightRequest, Journal
from harness.targets.live.passes import PassRunner
from harness.targets.live.rendezvous import Caller, Rendezvous
from harness.targets.live.session import Destination
from harness.workload.prompts import PromptTree, to_path
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO, disaggregated

IDENTITY = frames.Identity(UUID(int=1), 1, UUID(int=2))


class ManualClock(Clock):
    time = 0.0

    def now(self):
        return self.time

    def run(self, until=inf):
        while self.next_ms <= until and self.next_ms < inf:
            self.time = max(self.time, self.next_ms)
            self.fire_due()
        if until < inf:
            self.time = until


def name(message):
    return str(getattr(message, "action", getattr(message, "outcome", type(message).__name__)))


class End:
    """One end of a connection."""

    def __init__(self, bench, identity):
        self.bench, self.identity, self.open, self.heard = bench, identity, True, []

    def send(self, message):
        if self.open:
            self.bench.sent.append(name(message))
            for delivered in self.bench.relay(message):
                self.bench.clock.call_later(0, lambda delivered=delivered: self.peer.hear(delivered))

    def hear(self, message):
        if self.open:
            self.heard.append(message)
            self.listener.receive(frames.Frame(self.identity, message))

    def close(self):
        self.open = False
        self.bench.clock.call_later(0, self.peer.lose)

    def lose(self):
        if self.open:
            self.open = False
            self.listener.lost("connection lost")


class Bench:
    """One request of 8 tokens and 3 more: held at 10, activated at 18, done at 24. `relay` says what is delivered."""

    def __init__(self, engine_type="vllm", relay=lambda message: [message], timeout_ms=1000.0, **settings):
        scenario = load_scenario(disaggregated([(0, 8, 3, [1, 2])], **settings))
        [request], spec = scenario.requests, scenario.spec
        self.clock, self.relay, self.sent, self.engine_type = ManualClock(), relay, [], engine_type
        self.spec, self.request, self.recorder = spec, request, Recorder(spec.capture)
        self.prefill, self.decode = (
            PassRunner(
                make_ranks(pool, 0, make_timing(pool.rank), ReportOptions(per_token=True)), self.clock, self.recorder
            )
            for pool in spec.pools
        )
        self.terms = HandoffSettings(TransferCost.of(spec), timeout_ms)
        self.rendezvous = Rendezvous(find_rules(engine_type, DYNAMO), self.terms, self.prefill)
        self.job = Job(request.id, 0, 8, 3, to_path(PromptTree(scenario).add(request), 4), False)

    def source(self):
        self.rendezvous.add_source(HalfJob(self.job, IDENTITY, 0))

    def destination(self, identity=IDENTITY, order=None, engine_type=None):
        """Gives the decode worker's end of the connection."""
        ours, theirs = End(self, identity), End(self, identity)
        ours.peer, theirs.peer = theirs, ours
        theirs.listener = Caller(self.rendezvous, theirs)

        def connect(listener):
            ours.listener = listener
            return ours

        order = order or Order.of(find_rules(self.engine_type, DYNAMO))
        hello = frames.Register("Destination", 0, order, engine_type or self.engine_type)
        Destination(HalfJob(self.job, identity, 0), self.terms, self.decode, hello, connect)
        return ours

    def both(self):
        self.source()
        return self.destination()

    def finish(self):
        """Run until nothing is left to happen. Gives the log, once everything has been checked to be cleaned up."""
        self.clock.run()
        ends, cleaned = [], []
        journal = Journal(self.spec, [], lambda request, terminal: ends.append(terminal), cleaned.append)
        journal.flights["r0"] = InFlightRequest(self.request, 2, {"prefill": 0, "decode": 0})
        journal.take(self.recorder.events)
        assert (len(ends), len(cleaned), journal.flights) == (1, 1, {})
        for runner in (self.prefill, self.decode):
            assert (runner.ranks[0].used_blocks, runner.ranks[0].requests) == (0, {})
        self.terminal = ends[0]
        return journal.merged()
