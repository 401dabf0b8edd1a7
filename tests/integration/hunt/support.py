"""Gives each faulty target a name that the commands accept."""

from harness.targets import table
from harness.tools.hunt.search import run_batch
from tests.oracles.faulty import FAULTY, HONEST

REGISTRY = table.TARGETS
TARGETS = {**FAULTY, "honest": HONEST}


def row(name):
    return table.TargetInfo(name, "a faulty target", f"{__name__}:{name.replace('-', '_')}", "virtual")


def registered():
    return {name: row(name) for name in TARGETS}


def run_named_batch(*arguments):
    """Stands in for `run_batch`, to teach a pool's process the names."""
    REGISTRY.update(registered())
    return run_batch(*arguments)


def __getattr__(attribute):
    name = next((name for name in TARGETS if name.replace("-", "_") == attribute), attribute)
    if name not in TARGETS:
        raise AttributeError(name)
    return lambda options: TARGETS[name]
