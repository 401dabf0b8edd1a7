"""The contract test for placement policies: real replays, with every hook audited."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

from harness import checks
from harness.errors import InputError
from harness.events.log import EventLog
from harness.events.normalize import normalize
from harness.replayer.run import offline_log
from harness.routing.guard import Guard
from harness.routing.placement import Placement, PolicyFactory
from harness.routing.policies import Policies
from harness.rule_sets import RULE_SETS, Rules
from harness.workload.scenario import load_scenario

Spec = dict[str, Any]

_REQUESTS = 36
_PATIENCE_MS = 5
_RANK = {
    "block_size": 4,
    "num_gpu_blocks": 24,
    "max_num_batched_tokens": 32,
    "timing_model": {"type": "fixed", "prefill_ms": 10, "decode_ms": 2},
}


def check_placement_policy(placement: PolicyFactory, *, disaggregated: bool = True) -> None:
    """Raise AssertionError if the policies that `placement` makes break the contract.

    With `disaggregated=False` it is never asked for the policy of a prefill or a decode pool.
    """
    __tracebackhide__ = True
    for name, spec in _specs(disaggregated):
        try:
            _check(placement, spec)
        except InputError as error:
            # The cause is the policy's own exception, if it raised one.
            raise AssertionError(f"{error}\nin the run with {name}") from error.__cause__


class _Audit(Guard):
    """Also checks what a replay can do without: the policy's own account of what it holds."""

    def cancel_pending(self, request_id: str) -> bool:
        held = request_id in self.waiting
        if (answer := super().cancel_pending(request_id)) != held:
            raise self.mistake("cancel_pending", f"answered {answer} for {request_id}, which it was holding")
        self._count("cancel_pending")
        return held

    def snapshot(self, now_ms: float) -> dict[str, Any]:
        state = super().snapshot(now_ms)
        try:
            json.dumps(state, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise self.mistake("snapshot", f"must return what JSON can hold: {error}") from None
        return state

    def _release(self, hook: str, *arguments: Any) -> list[Placement]:
        placements = super()._release(hook, *arguments)
        for request_id in [placement.request_id for placement in placements] or ["no-such-request"]:
            if self.call("cancel_pending", request_id):
                raise self.mistake("cancel_pending", f"answered True for {request_id}, which it was not holding")
        self._count(hook)
        self.snapshot(arguments[-1])
        return placements

    def _count(self, hook: str) -> None:
        if (count := self.call("pending_count")) != len(self.waiting):
            held = ", ".join(self.waiting) or "nothing"
            raise self.mistake("pending_count", f"gave {count!r} after {hook}(), while it was holding {held}")


def _check(placement: PolicyFactory, spec: Spec) -> None:
    log = _run(partial(_Audit, factory=placement), spec)
    for event in log.events:
        if (reason := event.get("reason", "")).endswith("never released it"):
            raise InputError(f"{event['request']} would have waited for ever: {reason}")
    if not any(event.get("status") == "completed" for event in log.events):
        raise InputError("no request completed, so the policy could not be judged")
    if (verdict := checks.check(log)).findings:
        raise InputError(verdict.render())
    # Without the audit's extra calls, so that these must change nothing either.
    for first, second in zip_longest(log.events, _run(placement, spec).events):
        if first != second:
            raise InputError(
                f"two runs differ: {first} against {second}. Seed every generator, keep all state in the instance, "
                "and let snapshot() and pending_count() change nothing"
            )


def _run(placement: PolicyFactory, spec: Spec) -> EventLog:
    return normalize(offline_log(load_scenario(spec), Policies(placement)))


def _specs(disaggregated: bool) -> Iterator[tuple[str, Spec]]:
    handing_off = [rules for rules in RULE_SETS if rules.handoff]
    yield "one worker", _spec({"workers": 1})
    yield "three workers", _spec({"workers": 3})
    yield "two workers of two ranks", _spec({"workers": 2}, dp_size=2)
    yield "a concurrency limit", _spec({"workers": 2}, handing_off[-1]) | {"max_in_flight": 3}
    yield "workers that come and go", _scaled(_spec({"workers": 3}, dp_size=2))
    for rules in handing_off if disaggregated else ():
        spec, name = _spec({"prefill": 2, "decode": 3}, rules), f"{rules.engine_type} handoffs"
        yield f"{name} under {rules.name}", spec
        yield f"{name} between workers that come and go, under {rules.name}", _scaled(spec)
        yield f"{name} that are given up, and workers that die, under {rules.name}", _with_faults(spec, rules)


def _spec(pools: dict[str, int], rules: Rules = RULE_SETS[0], dp_size: int = 1) -> Spec:
    rank: Spec = _RANK | {"backend": rules.engine_type, "rules": rules.name}
    if rules.reads("sglang.num_reserved_decode_tokens"):
        rank["sglang"] = {"num_reserved_decode_tokens": 4}
    topology: Spec = {name: {"initial_workers": count, "startup_delay_ms": 15} for name, count in pools.items()}
    return {
        "topology": topology | {"kind": "aggregated" if len(pools) == 1 else "disaggregated"},
        "engine": {"dp_size": dp_size, "rank": rank},
        "trace_block_size": 4,
        "requests": list(_requests(dp_size)),
    }


def _requests(dp_size: int) -> Iterator[Spec]:
    """Yield bursts with shared prefixes. Some have no full block, some want no output, and one fits no cache."""
    for number in range(_REQUESTS):
        length = 200 if number == 20 else (3, 8, 14, 24, 37)[number * 2 % 5]
        request: Spec = {
            "id": f"r{number}",
            "arrival_time_ms": number // 9 * 60 + number % 9 // 3,
            "input_tokens": length,
            "output_tokens": (0, 1, 4, 12)[number % 4],
            "hash_ids": [number % 3 if block < 3 else number for block in range(-(-length // 4))],
        }
        if number % 2:
            request |= {"session_id": f"s{number % 3}", "metadata": {"priority": number % 5, "strict_priority": 0}}
        yield request | ({"dp_rank": 1} if dp_size > 1 and number % 7 == 0 else {})


def _scaled(spec: Spec) -> Spec:
    """Scale down while busy, to nothing across a burst, up with new ids, and to nothing after the last arrival."""
    sides = ["target_decode", *(["target_prefill"] if "prefill" in spec["topology"] else [])]
    targets = {1.5: 1, 30: 4, 61.5: 2, 110: 0, 130: 2, 183: 0, 400: 1}
    steps = [{"at_ms": at_ms, **dict.fromkeys(sides, target)} for at_ms, target in targets.items()]
    return spec | {"adapters": {"scaling": {"provider": "scripted", "config": {"steps": steps}}}}


def _with_faults(spec: Spec, rules: Rules) -> Spec:
    """Add faults that end requests so soon that they find the last of a burst still held back."""
    stop: Spec = {"kind": "cancel", "after": "arrived", "delay_ms": _PATIENCE_MS}
    trigger = {"after": "transfer_started"}
    if not rules.polls:
        stop, trigger = {"kind": "full_destination"}, {"state": "submitting"}
        spec = spec | {"topology": spec["topology"] | {"handoff_session_timeout_ms": _PATIENCE_MS}}
    faults = [stop | {"request": f"r{number}"} for number in (6, 7, 8, 16, 17, 35)]
    for number, pool in ((9, "prefill"), (27, "decode")):
        faults.append({"kind": "kill", "request": f"r{number}", "pool": pool, **trigger})
    return spec | {"faults": faults}
