"""What cannot be asked of a running server, or not without its owner's word."""

from collections.abc import Mapping
from math import inf
from typing import Any

from harness.errors import UnsupportedError
from harness.events.quirks import quirks_of, surely_fits
from harness.spec.faults import Delay, MessageFault, StopFault, Triggered
from harness.targets.servers.engine import Server
from harness.workload.request import Scenario

HARMLESS = ("cancel", "delay", "drop")
"""Faults that any client or proxy may cause."""
RISKY = ("duplicate", "bundle", "forge")
"""Faults that could crash a server, or poison its cache."""
_IF_DISPOSABLE = "if that is no loss, end its URL with #disposable=yes"
_SIGNALS = ("kill", "freeze")
_MESSAGES = ("prefill", "reserve", "request")


def require_sendable(scenario: Scenario) -> None:
    if not all(request.output_length for request in scenario.requests):
        raise UnsupportedError("a server needs output lengths of at least 1: servers differ on max_tokens 0")
    if any(request.ends_on_stop_token or request.ignore_eos is False for request in scenario.requests):
        raise UnsupportedError("a server is always sent ignore_eos: a client cannot choose where a model stops")


def require_injectable(scenario: Scenario, engine: type[Server], *, disposable: bool, ours: bool) -> None:
    seen = engine.milestones if len(scenario.spec.pools) > 1 else Server.milestones
    for fault in scenario.spec.faults:
        if fault.kind in _SIGNALS and not ours:
            raise UnsupportedError(
                f"only `{engine.engine_type}-server`, which starts its own servers, can {fault.kind} one"
            )
        if fault.kind in RISKY and not disposable:
            raise UnsupportedError(
                f"a `{fault.kind}` fault could crash the server or poison its cache; {_IF_DISPOSABLE}"
            )
        if fault.kind not in (*HARMLESS, *RISKY, *_SIGNALS) or (isinstance(fault, StopFault) and fault.pool):
            raise UnsupportedError(f"a proxy cannot cause this `{fault.kind}` fault, which lies between the servers")
        if isinstance(fault, Triggered) and fault.milestone not in seen:
            raise UnsupportedError(f"a proxy does not see `{fault.milestone}`, only {', '.join(seen)}")
        if isinstance(fault, MessageFault | Delay) and fault.message not in _MESSAGES:
            raise UnsupportedError(f"a proxy does not send `{fault.message}`, only {', '.join(_MESSAGES)}")


def require_schedulable(scenario: Scenario, pools: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse a request that an engine would accept and never run, so that all its other clients wait behind it."""
    for name, pool in pools.items():
        if not quirks_of(pool).keeps_page_free:
            continue
        context = pool["max_model_len"] or inf
        for request in scenario.requests:
            prompt, output = request.input_length, 1 if name == "prefill" else request.output_length
            is_accepted = prompt < pool["num_blocks"] * pool["block_size"] and prompt + output <= context
            if is_accepted and not surely_fits({**pool, "max_model_len": None}, prompt, output, preempted=False):
                raise UnsupportedError(
                    f"request {request.id} nearly fills the cache, which can hang the server; {_IF_DISPOSABLE}"
                )
