"""The units that a trace's times may be in."""

from harness.spec.workload import Trace

NS_IN = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
TO_MS = {"s": (1000, 1), "ms": (1, 1), "us": (1, 1000), "ns": (1, 1_000_000)}
"""A multiplier and a divisor, since a float cannot hold 0.001."""


def unit_of(trace: Trace) -> str | None:
    """The unit that the user gave, which overrules the format's and the file's."""
    return trace.time_unit if "time_unit" in trace.model_fields_set else None


def in_ms(time: float, unit: str) -> float:
    multiplier, divisor = TO_MS[unit]
    return time * multiplier / divisor


def epoch_unit(time: float) -> str | None:
    """The unit in which this is a Unix time from 2001 to 2096."""
    return next((unit for unit, ns in NS_IN.items() if 1e18 <= time * ns < 4e18), None)
