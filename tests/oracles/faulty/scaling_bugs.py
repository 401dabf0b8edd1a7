"""Bugs in starting, draining and removing workers."""

from harness.replayer.pool import Pool
from harness.replayer.scaler import Scaler
from harness.scaling.lifecycle import Lifecycle
from tests.oracles.faulty.planting import bug


@bug(Pool, "apply", "placed-on-active", "scaling/start-and-drain.*")
def draining_worker_still_gets_requests(pool, original, transition):
    if transition.state == "draining":
        return pool.workers[transition.worker]
    if transition.prior == "draining":
        original(pool, transition._replace(state="draining"))
    return original(pool, transition)


@bug(Scaler, "take_drained", "drain-loses-nothing", "scaling/start-and-drain.*")
def worker_removed_with_its_requests(scaler, original, pool, now):
    return [pool.lifecycle.remove(worker, now) for worker in list(pool.lifecycle.draining)]


@bug(Scaler, "remove_drained", "drain-ends", "scaling/s*drain.*")
def drained_worker_never_removed(scaler, original, now):
    pass


@bug(Lifecycle, "scale_to", "legal-transitions", "scaling/source-outlives-drain.*")
def id_of_a_removed_worker_used_again(lifecycle, original, target, now):
    lifecycle._next_id = lifecycle.paid
    return original(lifecycle, target, now)
