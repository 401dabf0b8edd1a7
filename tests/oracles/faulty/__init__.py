"""Deliberately faulty targets: the offline replayer, each time with one bug planted in it.

`FAULTY[name]` runs any scenario. Its `rule` is what must catch it, and its `cells` are where that must happen.
"""

from tests.oracles.faulty import (  # noqa: F401
    cache_bugs,
    cleanup_bugs,
    driver_bugs,
    dynamo_1_6_bugs,
    handoff_bugs,
    real_engine_bugs,
    release_bugs,
    report_bugs,
    scaling_bugs,
    scheduler_bugs,
)
from tests.oracles.faulty.planting import EXPECTATION, FAULTY, HONEST, FaultyTarget

__all__ = ["EXPECTATION", "FAULTY", "HONEST", "FaultyTarget"]
