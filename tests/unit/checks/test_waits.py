"""What turns and dependencies change in the rules about arrivals."""

import pytest

from harness.checks import check
from tests.unit.checks.logs import changed, with_header
from tests.unit.checks.waiting_logs import GRAPH, SESSIONS, ending, without


@pytest.mark.parametrize(
    ("log", "broken"),
    [
        (changed(without(ending(SESSIONS, "a", "failed"), "b"), "arrived", "c", t_ms=10.0), []),
        (without(ending(GRAPH, "c", "rejected"), "d"), []),
        (without(SESSIONS, "b"), ["all-arrive", "max-in-flight"]),
        (without(ending(SESSIONS, "a", "rejected"), "b"), ["all-arrive", "max-in-flight"]),
        (without(GRAPH, "d"), ["all-arrive"]),
        (without(ending(GRAPH, "d", "rejected"), "c"), ["all-arrive"]),
        (changed(SESSIONS, "arrived", "c", t_ms=11.0), ["max-in-flight"]),
        (with_header(changed(SESSIONS, "arrived", "b", t_ms=16.0), clock="real"), []),
    ],
    ids=[
        "a failed turn excuses the next and frees the place",
        "a rejection excuses the rest of the play",
        "a turn is lost",
        "a rejected turn excuses nothing",
        "a request of a play is lost",
        "a later rejection excuses nothing",
        "a session starts during the wait of another",
        "a real clock may be late",
    ],
)
def test_requests_that_never_ran_and_places(log, broken):
    assert [finding.rule for finding in check(log).findings] == broken
