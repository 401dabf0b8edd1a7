"""Replacing one method of the replayer for the length of a run, and watching that run from outside."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partialmethod
from itertools import count
from unittest.mock import patch

from harness.events.log import EventLog
from harness.replayer.header import full_observation, make_header
from harness.replayer.recorder import Recorder
from harness.replayer.run import _make_loop
from harness.replayer.worker import Worker
from harness.routing.policies import Policies

EXPECTATION = "expectation"
"""The rule of a bug whose logs obey every invariant, so that only a case's `expect` or a comparison can show it."""


@dataclass(frozen=True)
class FaultyTarget:
    """A target on a virtual clock. It patches classes while it runs, so it is not for threads."""

    name: str
    rule: str | None
    """An invariant's id, or `EXPECTATION`."""
    cells: str
    """A glob over the ids of built-in cells. Every one that it matches must catch the bug."""
    plant: Callable[[], AbstractContextManager]

    def run(self, scenario):
        spec = scenario.spec
        recorder = Recorder(spec.capture)
        with self.plant(), _watchdog(scenario):
            loop = _make_loop(scenario, Policies(), recorder, None)
            try:
                loop.run()
            except Exception as error:  # A bug may end in any crash, which an adapter reports as a stall.
                stuck = [record.request.id for record in loop.records if record.status is None]
                recorder.events.append({"t_ms": loop.now, "kind": "stalled", "requests": stuck, "reason": repr(error)})
        return EventLog(make_header(scenario, self.name, "virtual", full_observation(spec)), recorder.events)


def _replace(owner, method, replacement):
    return patch.object(owner, method, partialmethod(replacement, getattr(owner, method)))


def _watchdog(scenario):
    """Counts passes instead of seconds, so that a hang gives the same log on every machine."""
    passes = count()
    limit = 1000 + 20 * sum(request.input_length + request.output_length for request in scenario.requests)

    def start(worker, original, *arguments):
        if next(passes) > limit:
            raise TimeoutError(f"no end after {limit} passes")
        return original(worker, *arguments)

    return _replace(Worker, "start", start)


HONEST = FaultyTarget("honest", None, "*", nullcontext)
FAULTY: dict[str, FaultyTarget] = {}


def bug(owner, method, rule, cells):
    """Register a target in which the decorated function is `owner.method`. It gets the real one after `self`."""

    def register(replacement):
        name = replacement.__name__.replace("_", "-")
        assert name not in FAULTY
        FAULTY[name] = FaultyTarget(name, rule, cells, lambda: _replace(owner, method, replacement))
        return replacement

    return register
