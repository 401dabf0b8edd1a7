"""One handoff boiled down to a summary without times, which every target must give alike.

The summary is read from the event log alone. A field whose evidence the target cannot show is None.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final

from harness.checks.history import History
from harness.checks.invariants import check
from harness.checks.verdict import Finding, Verdict, rule_sets_of, targets_of
from harness.events.log import EventLog
from harness.rule_sets import Rules

Summary = dict[str, Any]
Fields = dict[str, Any]
"""A summary laid flat, with dotted names."""

_MILESTONES: Final = {
    "source_held": "SourceHeld",
    "destination_accepted": "DestinationAccepted",
    "destination_reserved": "DestinationReserved",
    "destination_activated": "DestinationActivated",
    "source_released": "SourceReleased",
    "handoff_completed": "Completed",
}
_ORDERS: Final = {"source_held": "SourceFirst", "destination_reserved": "DestinationFirst"}
_ON_ACTIVATION: Final = "destination_stored.on_activation"
_SHOW_A_HANDOFF: Final = frozenset({"order", "lifecycle", "source_output_tokens", _ON_ACTIVATION, "driver_drained"})
"""An aggregated server could give any other field its valid value."""


@dataclass(frozen=True, slots=True)
class HandoffReport:
    """What a target made of the fixture. It is true if the verdict is."""

    summary: Summary
    """What `harness handoff --json` prints. If runs differ, it is that of one which is not valid."""
    verdict: Verdict

    def __bool__(self) -> bool:
        return self.verdict.ok


def fixture(
    engine_type: str, timing_mode: str, rendezvous_first: str | None = None, rules: Rules | None = None
) -> dict[str, Any]:
    """The spec: one request of two blocks, on one worker in each pool. It suits `rules`, if they are given."""
    rank: dict[str, Any] = {
        "backend": engine_type,
        "block_size": 4,
        "num_gpu_blocks": 64,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 2,
        "speedup_ratio": 1000,
        "decode_speedup_ratio": 1000,
        "kv_transfer_bandwidth": 1,
        "kv_transfer_bytes_per_token": 1_000_000,
        "kv_transfer_timing_mode": timing_mode,
    }
    if rules and rules.reads("sglang") and rules.reads("sglang.num_reserved_decode_tokens"):
        # With its defaults, so small a destination would reserve nothing and store nothing.
        rank["sglang"] = {"num_reserved_decode_tokens": 8, "disaggregation_decode_enable_radix_cache": True}
    one = {"initial_workers": 1}
    tokens = {"input_token_ids": list(range(8)), "output_token_ids": [7, 8]}
    return {
        "topology": {"kind": "disaggregated", "prefill": one, "decode": one, "rendezvous_first": rendezvous_first},
        "engine": {"rank": rank},
        "capture": {"tokens": True, "blocks": True},
        "requests": [{"id": "fixture", "arrival_time_ms": 0, "input_tokens": 8, "output_tokens": 2, **tokens}],
    }


def _order(history: History) -> str | None:
    return next((_ORDERS[event["kind"]] for event in history.of(*_ORDERS)), None)


def _lifecycle(history: History) -> list[str]:
    steps = [
        "Canceled" if event.get("outcome") == "canceled" else _MILESTONES[event["kind"]]
        for event in history.of(*_MILESTONES)
    ]
    if history.quirks("prefill").has_no_coordinator and steps[-3:-1] == ["SourceReleased", "DestinationActivated"]:
        # Each side hears of the transfer by itself, so their order means nothing.
        steps[-3:-1] = ["DestinationActivated", "SourceReleased"]
    return steps


def _destination_tokens(history: History) -> int:
    if history.sees("token.pool"):
        return sum(event["pool"] == "decode" for event in history.of("token"))
    return sum(event["output_length"] for event in history.of("terminal"))


def _stored(history: History) -> tuple[int, int, int]:
    """The destination's blocks before its activation, by it, and again. The activation is over when a pass starts.

    A real engine activates a request as it chooses that pass, and announces the blocks when the pass ends.
    """
    over_at = "first_token" if history.quirks("decode").has_no_coordinator else "admitted"
    before = repeated = 0
    activated = decoding = False
    by_activation: set[int] = set()
    for event in history.of("destination_activated", over_at, "kv_stored"):
        if event["kind"] == "destination_activated":
            activated = True
        elif event.get("pool", "decode") != "decode":
            continue
        elif event["kind"] == over_at:
            decoding = activated
        elif not activated:
            before += len(event["blocks"])
        else:
            for block in event["blocks"]:
                repeated += block in by_activation
                if not decoding:
                    by_activation.add(block)
    return before, len(by_activation), repeated


def _drained(history: History, pool: str) -> bool:
    finals = [event for event in history.of("worker_final") if event["pool"] == pool]
    return bool(finals) and not any(event["used_blocks"] or event["requests"] for event in finals)


def _driver_drained(history: History) -> bool:
    def requests(kind: str) -> set[str]:
        return {event["request"] for event in history.of(kind)}

    return requests("arrived") <= requests("terminal") & requests("handoff_completed") and not history.of("stalled")


_KV: Final = ("kv_stored.pool", "kv_stored.blocks", "destination_activated", "admitted.pool")
_FINAL: Final = ("worker_final.pool", "worker_final.used_blocks", "worker_final.requests")

_READERS: Final[dict[str, tuple[tuple[str, ...], Callable[[History], Any]]]] = {
    "engine_type": (("header.pools",), lambda history: history.header["pools"].get("prefill", {}).get("engine_type")),
    "order": (tuple(_ORDERS), _order),
    "lifecycle": (tuple(_MILESTONES), _lifecycle),
    "source_output_tokens": (
        ("source_held.output_length",),
        lambda history: sum(event["output_length"] for event in history.of("source_held")),
    ),
    "destination_output_tokens": (("terminal.output_length",), _destination_tokens),
    "completed_requests": (
        ("terminal.status",),
        lambda history: sum(event["status"] == "completed" for event in history.of("terminal")),
    ),
    "destination_stored.before_activation": (_KV, lambda history: _stored(history)[0]),
    _ON_ACTIVATION: (_KV, lambda history: _stored(history)[1]),
    "destination_stored.repeated_activation_hashes_after_activation": (_KV, lambda history: _stored(history)[2]),
    "source_drained": (_FINAL, lambda history: _drained(history, "prefill")),
    "destination_drained": (_FINAL, lambda history: _drained(history, "decode")),
    "driver_drained": (("arrived", "handoff_completed"), _driver_drained),
}
"""Each field, with the evidence that it needs and how it is read."""


def _read(history: History) -> tuple[Fields, dict[str, str]]:
    """The fields that the log shows, and for each of the others what it lacks."""
    fields, lacks = {}, {}
    for name, (needs, reader) in _READERS.items():
        if lack := history.lack(needs):
            lacks[name] = lack
        else:
            fields[name] = reader(history)
    return fields, lacks


def _nested(fields: Fields) -> Summary:
    summary: Summary = {}
    for name in _READERS:
        group, _, leaf = name.rpartition(".")
        (summary.setdefault(group, {}) if group else summary)[leaf] = fields.get(name)
    return summary


def flat(summary: Summary) -> Iterator[tuple[str, Any]]:
    """Each field under the dotted name by which a verdict knows it."""
    for name in _READERS:
        group, _, leaf = name.rpartition(".")
        yield name, (summary[group] if group else summary)[leaf]


def _valid_values(offline: History) -> Fields:
    """Return the valid value of each field under this set-up. For the activation's blocks, any above 0 is valid."""
    held, accepted, reserved, *rest = _MILESTONES.values()
    source_first = offline.transfer["order"] == "source_first"
    return {
        "engine_type": offline.setting("prefill", "engine_type"),
        "order": "SourceFirst" if source_first else "DestinationFirst",
        "lifecycle": [held, accepted, reserved, *rest] if source_first else [accepted, reserved, held, *rest],
        "source_output_tokens": 1,
        "destination_output_tokens": 2,
        "completed_requests": 1,
        "destination_stored.before_activation": 0,
        "destination_stored.repeated_activation_hashes_after_activation": 0,
        "source_drained": True,
        "destination_drained": True,
        "driver_drained": True,
    }


def _violations(fields: Fields, valid: Fields, offline: Fields) -> Iterator[Finding]:
    if _SHOW_A_HANDOFF.isdisjoint(fields):
        yield Finding("nothing-checked", None, "no field of the summary that shows a handoff is observable")
    for name, value in fields.items():
        if name in valid and value != valid[name]:
            yield Finding(name, None, f"is {json.dumps(value)}, and must be {json.dumps(valid[name])}")
        elif name == _ON_ACTIVATION and not value:
            yield Finding(name, None, "is 0, and must be above 0")
        elif value != offline[name]:
            yield Finding(name, None, f"is {json.dumps(value)}, and offline it is {json.dumps(offline[name])}")


def judge_handoff(runs: Mapping[str, EventLog], offline: EventLog) -> HandoffReport:
    """Each named run of the fixture must keep the invariants, and give a valid summary that equals offline's."""
    replayed = History(offline)
    (reference, _), valid = _read(replayed), _valid_values(replayed)
    findings: list[Finding] = []
    passed: list[str] = []
    not_observable: dict[str, str] = {}
    shown: list[Fields] = []
    judged = requests = 0
    for name, log in runs.items():
        history = History(log)
        (fields, lacks), invariants = _read(history), check(history)
        violations = list(_violations(fields, valid, reference))
        shown.insert(0 if violations else len(shown), fields)
        findings += (replace(finding, log=name) for finding in (*violations, *invariants.findings))
        judged, requests = judged + invariants.judged, requests + invariants.requests
        passed += (*fields, *invariants.passed)
        not_observable |= {**lacks, **invariants.not_observable}
    unproven = not_observable.keys() | {finding.rule for finding in findings}
    held = [rule for rule in dict.fromkeys(passed) if rule not in unproven]
    scope = f"summary and invariants, on {' and '.join(runs)}"
    if unseen := len(not_observable.keys() & _READERS.keys()):
        scope += f"; {unseen} of the summary's {len(_READERS)} fields are not observable, and so unproven"
    headers = [log.header for log in runs.values()]
    verdict = Verdict(
        findings,
        held,
        not_observable,
        scope=scope,
        targets=targets_of(*headers),
        rule_sets=rule_sets_of(*headers),
        judged=judged,
        requests=requests,
    )
    return HandoffReport(_nested(shown[0]), verdict)
