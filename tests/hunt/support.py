"""Gives each faulty target a name that the commands accept."""

from harness.targets import registry
from tests.faulty import FAULTY, HONEST

REGISTRY = registry._BUILT_IN
TARGETS = {**FAULTY, "honest": HONEST}


def registered():
    return {name: (__name__, name) for name in TARGETS}


def __getattr__(name):
    if name not in TARGETS:
        raise AttributeError(name)
    return lambda options: TARGETS[name]
