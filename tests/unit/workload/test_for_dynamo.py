"""Turns and graphs that a spec can hold, and Dynamo's traces cannot."""

import pytest

from harness.errors import UnsupportedError
from harness.targets.dynamo.quirks import Quirks
from harness.targets.dynamo.replay.trace import Translation
from harness.workload.scenario import load_scenario
from tests.unit.spec.support import spec


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ([{}, {"follows": {"request_id": "0"}, "arrival_time_ms": 5}], "has an arrival time of its own"),
        (
            [{}, {"follows": {"request_id": "0"}}, {"follows": {"request_id": "1", "extends_prompt": True}}],
            "either every later turn extends the prompt",
        ),
        ([{"play_id": "p", "arrival_time_ms": 5}], "would move the graph to time 0"),
    ],
)
def test_they_are_refused_with_the_reason(keys, reason):
    [model] = spec()["requests"]
    requests = [model | {"id": str(number)} | more for number, more in enumerate(keys)]
    with pytest.raises(UnsupportedError, match=reason):
        Translation(load_scenario(spec() | {"requests": requests}), Quirks())
