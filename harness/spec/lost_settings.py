"""Settings that a run would pass over, though they are there to change its result.

One that is idle because of another choice that the spec spells out is only a caution: a case or a sweep may vary that.
"""

from pydantic import BaseModel

from harness.spec.base import changed
from harness.spec.engine import Role
from harness.spec.replay import Disaggregated, ReplaySpec, role_path
from harness.spec.wording import Faults, FieldPath


def lost_settings(spec: ReplaySpec) -> Faults:
    if isinstance(spec.topology, Disaggregated):
        if (engine := spec.engine) and engine.prefill and engine.decode:
            for path in _unrepeated(engine, [engine.prefill, engine.decode], tuple(Role.model_fields)):
                yield ("engine", *path), "is lost, as `prefill` and `decode` are not merged with it; put it in each"
        if not spec.topology.handoff_latency_ms:
            yield from _untimed_transfers(spec)
    for pool in spec.pools:
        if "backend" not in pool.rank.model_fields_set and changed(pool.rank, "sglang"):
            yield (*role_path(spec, pool), "rank", "sglang"), "needs `backend: sglang`; the default is vllm"


def _unrepeated(shared: BaseModel, own: list[BaseModel], names: tuple[str, ...]) -> list[FieldPath]:
    """What `shared` sets, and none of `own` does."""
    paths: list[FieldPath] = []
    for name in changed(shared, *names):
        if name == "rank":
            rank, ranks = getattr(shared, name), [getattr(role, name) for role in own]
            paths += [(name, *path) for path in _unrepeated(rank, ranks, tuple(type(rank).model_fields))]
        elif not any(name in role.model_fields_set for role in own):
            paths.append((name,))
    return paths


def _untimed_transfers(spec: ReplaySpec) -> Faults:
    """A bandwidth is given, and yet transfers would take no time. One of 0 on the prefill engine asks for that."""
    source = spec.pools[0].rank
    if source.kv_transfer_bandwidth == 0 or (source.transfer_bytes_per_token and source.kv_transfer_bandwidth):
        return
    message = "times no transfer unless the prefill engine has both it and `kv_bytes_per_token`"
    for pool in spec.pools:
        if pool.rank.kv_transfer_bandwidth:
            yield (*role_path(spec, pool), "rank", "kv_transfer_bandwidth"), message
