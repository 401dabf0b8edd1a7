"""The types of the values in an event log, with the bounds that the reader enforces."""

import sys
from typing import Annotated, Literal

from msgspec import Meta

_LARGEST_COUNT = 2**63 - 1
"""The checks turn counts into floats, so a count cannot be of any size."""

Count = Annotated[int, Meta(ge=0, le=_LARGEST_COUNT)]
Positive = Annotated[int, Meta(ge=1, le=_LARGEST_COUNT)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]

PoolName = Literal["agg", "prefill", "decode"]
Status = Literal["completed", "rejected", "failed", "canceled"]
HandoffOrder = Literal["source_first", "destination_first"]
FaultKind = Literal[
    "cancel", "timeout", "fail", "disconnect", "kill", "duplicate", "drop", "delay", "full_destination",
    "freeze", "bundle", "forge",
]  # fmt: skip


def doc(meaning: str) -> Meta:
    """Give a field its meaning, which goes into the JSON Schema and from there into the reference."""
    return Meta(description=meaning)
