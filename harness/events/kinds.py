"""The vocabulary of the event log. `docs/event-log.md` says what each kind and field means."""

from typing import Final

FORMAT: Final = "harness.events"
VERSION: Final = 1

_AT = ("pool", "worker")

FIELDS: Final[dict[str, tuple[str, ...]]] = {
    "arrived": ("input_length", "requested_output_length", "blocks"),
    "queued": ("pool",),
    "placed": (*_AT, "overlap_blocks", "best_overlap_blocks"),
    "router_heard": (*_AT, "until_ms"),
    "admitted": (*_AT, "reused_input_tokens"),
    "preempted": _AT,
    "first_token": _AT,
    "token": (*_AT, "index"),
    "terminal": ("status", "output_length", "reason"),
    "source_held": (*_AT, "output_length"),
    "destination_accepted": _AT,
    "destination_reserved": (*_AT, "missing_tokens"),
    "transfer_started": ("tokens", "duration_ms"),
    "transfer_completed": (),
    "destination_activated": _AT,
    "source_released": _AT,
    "source_canceled": _AT,
    "destination_canceled": _AT,
    "handoff_completed": ("outcome",),
    "kv_stored": (*_AT, "first_block", "blocks"),
    "kv_removed": (*_AT, "blocks"),
    "unblocked": (*_AT, "holder"),
    "fault": ("fault",),
    "worker_lost": _AT,
    "worker_starting": _AT,
    "startup_canceled": _AT,
    "worker_ready": _AT,
    "worker_draining": _AT,
    "worker_removed": (*_AT, "used_blocks", "requests"),
    "worker_final": (*_AT, "used_blocks", "requests"),
    "time_limit": ("last_active_ms",),
    "stalled": ("requests", "reason"),
}
"""Each kind's fields beyond `t_ms`, `kind` and `request`, in the order in which they are written."""

LIFECYCLE: Final = ("worker_starting", "startup_canceled", "worker_ready", "worker_draining", "worker_removed")
"""The kinds that scaling brings about."""
