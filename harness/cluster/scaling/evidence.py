"""Batches of worker transitions, in the form of Dynamo's `lifecycle_operations`."""

from collections.abc import Sequence
from typing import Any

from harness.cluster.scaling.lifecycle import Lifecycle, Transition


class Evidence:
    def __init__(self) -> None:
        self.operations: list[dict[str, Any]] = []
        self._origins: dict[tuple[str, int], int] = {}
        """For each worker, the last decision that concerned it."""

    def record(
        self,
        now: float,
        pool: str,
        cause: str,
        tick: int | None,
        transitions: Sequence[Transition],
        after: Lifecycle,
        released: list[str],
    ) -> None:
        # Dynamo has no record of a canceled start-up. The event log has.
        transitions = [transition for transition in transitions if transition.kind != "startup_canceled"]
        if not transitions and not released:
            return
        ordinal = len(self.operations)
        if tick is not None:
            self._origins.update({(pool, t.worker): ordinal for t in transitions if t.state != "removed"})
        origins = [self._origins[pool, transition.worker] for transition in transitions]
        self.operations.append(
            {
                "operation_ordinal": ordinal,
                "at_ms": now,
                "pool": pool,
                "cause": cause,
                "planner_tick_ordinal": tick,
                "origin_operation_ordinal": origins[0] if tick is None and len(set(origins)) == 1 else None,
                "transitions": [
                    {
                        "worker_id": transition.worker,
                        "transition": transition.kind,
                        "prior_state": transition.prior,
                        "state": transition.state,
                        "origin_operation_ordinal": origin,
                    }
                    for transition, origin in zip(transitions, origins, strict=True)
                ],
                "state_after_batch": {
                    "active": list(after.active),
                    "starting": list(after.starting),
                    "draining": list(after.draining),
                },
                "topology_released_request_uuids": released,
            }
        )
