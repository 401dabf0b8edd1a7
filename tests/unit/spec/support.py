"""Small specs to vary."""

import pytest

from harness.errors import InputError
from harness.workload.scenario import load_with_flags

AGGREGATED = {"kind": "aggregated", "workers": {"initial_workers": 1}}
DISAGGREGATED = {"kind": "disaggregated", "prefill": {"initial_workers": 1}, "decode": {"initial_workers": 2}}


def request(**keys):
    return {"id": "a", "arrival_time_ms": 0, "input_tokens": 8, "output_tokens": 2} | keys


def spec(**keys):
    return {"topology": AGGREGATED, "requests": [request()]} | keys


def with_rank(**keys):
    return spec(engine={"rank": keys})


def refusal(source, at=(), **flags):
    """The error that loading raises."""
    with pytest.raises(InputError) as caught:
        load_with_flags(source, flags, at=at)
    return caught.value
