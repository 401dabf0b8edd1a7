"""Gives each faulty target a name that the commands accept."""

from harness.targets import registry
from harness.tools.hunt.search import run_batch
from tests.oracles.faulty import FAULTY, HONEST

REGISTRY = registry._BUILT_IN
TARGETS = {**FAULTY, "honest": HONEST}


def registered():
    return {name: (__name__, name) for name in TARGETS}


def run_named_batch(*arguments):
    """Stands in for `run_batch`, to teach a pool's process the names."""
    REGISTRY.update(registered())
    return run_batch(*arguments)


def __getattr__(name):
    if name not in TARGETS:
        raise AttributeError(name)
    return lambda options: TARGETS[name]
