"""An adapter that runs one of the examples, with the bug that a file names planted in its system's scheduler."""

import os
import runpy
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

CHOICE = Path(os.environ["PLANTED_CHOICE"])
EXAMPLE = runpy.run_path(os.environ["PLANTED_ADAPTER"])
CAPABILITIES = EXAMPLE["CAPABILITIES"]

_TRANSFORMERS = "transformers.generation.continuous_batching.scheduler"
_SCHED_SIM = "sched_sim.schedulers.cache_aware.CacheAwareScheduler"


def main(run):
    name = CHOICE.read_text()
    with globals()[name]() if name else nullcontext():
        EXAMPLE["main"](run)


def _around(method, replacement):
    """Patch a method with a function that is given the original first."""
    patcher = patch(method, lambda *arguments: replacement(original, *arguments))
    original, _ = patcher.get_original()
    return patcher


def keeps_the_blocks_of_a_canceled_request():
    def clear(original, scheduler):
        with patch.object(scheduler.cache, "free_blocks"):
            return original(scheduler)

    return _around(f"{_TRANSFORMERS}.Scheduler.clear_cancelled_requests", clear)


def serves_the_newest_first():
    return _around(f"{_TRANSFORMERS}.Scheduler._get_waiting_candidates", lambda original, self: original(self)[::-1])


def drops_the_prefix_match():
    def infer(original, scheduler, *arguments):
        with patch.object(scheduler.cache, "use_prefix_sharing", False):
            return original(scheduler, *arguments)

    return _around(f"{_TRANSFORMERS}.Scheduler._infer_request_tokens", infer)


def wastes_half_the_token_budget():
    def schedule(original, scheduler, token_budget, cache_budget):
        return original(scheduler, token_budget // 2, cache_budget)

    return _around(f"{_TRANSFORMERS}.FIFOScheduler.schedule_batch", schedule)


def admits_one_too_many():
    def schedule(original, scheduler, now):
        with patch.object(scheduler, "max_batch_size", scheduler.max_batch_size + 1):
            return original(scheduler, now)

    return _around(f"{_SCHED_SIM}.schedule_iteration", schedule)


def admits_only_into_an_empty_batch():
    def schedule(original, scheduler, now):
        with patch.object(scheduler, "max_batch_size", 0 if scheduler.running_batch else scheduler.max_batch_size):
            return original(scheduler, now)

    return _around(f"{_SCHED_SIM}.schedule_iteration", schedule)


def grows_without_memory():
    return patch("sched_sim.memory.block_manager.BlockManager.append_slot", lambda *_: True)


def sorts_its_queue_backwards():
    def sort(original, scheduler):
        original(scheduler)
        scheduler.waiting_queue.reverse()

    return _around(f"{_SCHED_SIM}._sort_waiting_queue", sort)
