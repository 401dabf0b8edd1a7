"""Mended bugs of vLLM, put back at run time. Each is named after its pull request in vllm-project/vllm.

`python vllm_bugs.py CHOICE RUNNER` runs the target's runner. Each new scheduler gets the bug that the file CHOICE names
at that moment, so one import of vLLM serves them all.
"""

import inspect
import os
import runpy
import sys
import textwrap
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

BUGS = {}
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
_PLANNER = f"{_NIXL}.pull_scheduler:NixlPullConnectorScheduler"
_WORKER = f"{_NIXL}.pull_worker:NixlPullConnectorWorker"


def bug(function):
    BUGS[function.__name__] = function
    return function


def around(place, name):
    """Replace a method by the decorated function, which gets the original as its first argument."""

    def install(patch):
        owner = resolve_name(place)
        original = getattr(owner, name)
        mock.patch.object(owner, name, lambda *arguments, **options: patch(original, *arguments, **options)).start()

    return install


def edit(place, name, old, new):
    """Change one phrase of a method that is too long to wrap."""
    owner = resolve_name(place)
    original = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(original))
    assert source.count(old) == 1, old
    padding = "\n" * (original.__code__.co_firstlineno - 1)
    made = {}
    exec(compile(padding + source.replace(old, new), inspect.getfile(original), "exec"), original.__globals__, made)
    mock.patch.object(owner, name, made[name]).start()


# Batches and the cache


@bug
def pr9629_abort_frees_nothing():
    """An aborted request left its queue, and kept its blocks."""

    @around(_SCHEDULER, "_free_request")
    def _(original, scheduler, request, **options):
        return (None, None) if request.status.name == "FINISHED_ABORTED" else original(scheduler, request, **options)


@bug
def pr11186_full_hit_recomputes_one_token():
    """Of a prompt that was cached to its end, only the last token was computed again, and not its whole block."""

    @around(_MANAGER, "get_computed_blocks")
    def _(original, manager, request, *arguments):
        blocks, tokens, *rest = original(manager, request, *arguments)
        is_cached = request.block_hashes and manager.block_pool.get_cached_block(request.block_hashes[-1], [0])
        if is_cached and tokens * len(request.block_hashes) == request.num_tokens * (len(request.block_hashes) - 1):
            tokens = request.num_tokens - 1
        return blocks, tokens, *rest


@bug
def pr37307_admits_by_the_first_chunk():
    """A prompt was admitted if its first chunk fitted, only to be preempted further on."""

    @around(_MANAGER, "allocate_slots")
    def _(original, *arguments, **options):
        return original(*arguments, **options | {"full_sequence_must_fit": False})


@bug
def pr23713_victim_stays_in_the_batch():
    """Under priorities, a victim that had already been scheduled in the same step was not taken out of the batch."""
    edit(_SCHEDULER, "schedule", "if preempted_req in scheduled_running_reqs:", "if False:")


@bug
def pr49206_victim_shifts_the_queue():
    """Under priorities, preempting a request that had been passed over made another miss the step."""
    edit(_SCHEDULER, "schedule", "if victim_index < req_index:", "if preempted_req in scheduled_running_reqs:")


# Asynchronous scheduling


@bug
def pr27922_step_beyond_max_tokens():
    """A request whose last token was under way was given one more step."""
    around(_SCHEDULER, "_needs_no_more_steps")(lambda *_: False)


@bug
def pr48245_late_token_of_a_victim():
    """The token that came for a request after its preemption was taken off counters that had been reset."""
    edit(
        _SCHEDULER,
        "_update_request_with_output",
        "not is_stale and request.num_output_placeholders > 0",
        "self.scheduler_config.async_scheduling",
    )


@bug
def pr45357_frees_under_a_pass():
    """A decode worker freed blocks that a pass in flight would still write, so a transfer could land in them."""

    @around(_SCHEDULER, "_free_request_blocks")
    def _(original, scheduler, request):
        with mock.patch.object(scheduler, "defer_block_free", False):
            original(scheduler, request)


@bug
def pr49675_preempts_for_nothing():
    """A decode worker preempted requests whose blocks could not be freed yet, and so went on to preempt them all."""
    edit(_SCHEDULER, "schedule", "not self._request_blocks_can_be_freed(preempted_req)", "False")


# The handoff


@bug
def pr18632_nothing_to_read_tells_nobody():
    """A decode worker that lacked no whole block of a prompt read nothing, and did not tell the source."""

    @around(_PLANNER, "get_num_new_matched_tokens")
    def _(original, planner, request, cached):
        if request.num_prompt_tokens - cached < planner.block_size:
            request.kv_transfer_params["do_remote_prefill"] = False
        return original(planner, request, cached)


@bug
def pr25067_abort_frees_held_blocks():
    """An abort that reached the source after the prefill had ended freed the blocks, which were then freed again."""
    edit(_SCHEDULER, "finish_requests", "request is None or request.is_finished()", "request is None")


@bug
def pr26012_abort_leaks_an_id():
    """The source's worker remembered for ever each request that was aborted during its prefill."""

    @around(_WORKER, "start_load_kv")
    def _(original, worker, metadata):
        metadata.reqs_not_processed.clear()
        original(worker, metadata)


@bug
def pr32255_abort_frees_under_a_read():
    """A request that was aborted during its read lost its blocks at once, though the read went on filling them."""
    around(_SCHEDULER, "_free_request")(lambda original, scheduler, request, **_: original(scheduler, request))

    @around(_SCHEDULER, "_update_from_kv_xfer_finished")
    def _(original, scheduler, news):
        news.finished_recving = [request for request in news.finished_recving or () if request in scheduler.requests]
        original(scheduler, news)


@bug
def pr41269_rejection_tells_nobody():
    """A handoff that the decode worker turned away left its blocks on the source until they timed out."""

    @around(_PLANNER, "request_finished")
    def _(original, planner, request, blocks):
        result = original(planner, request, blocks)
        if request.num_prompt_tokens >= planner.vllm_config.model_config.max_model_len:
            planner._reqs_need_recv.pop(request.request_id, None)
        return result


@bug
def pr41383_waiting_does_not_renew():
    """The source's blocks timed out even while their request was waiting in the decode worker's queue."""
    around(_WORKER, "_handle_heartbeat")(lambda *_: None)


@bug
def pr43433_idle_source_stops_polling():
    """A source with nothing but held requests counted as idle, and so never heard that they had been read."""
    around(_SCHEDULER, "has_finished_requests")(lambda _, scheduler: bool(scheduler.finished_req_ids))


@bug
def pr50789_renewed_lease_shields_later_ones():
    """The search for expired leases stopped at the first live one, though heartbeats had undone their order.

    This pull request reported it and proposed the mend that 0.36.0 has.
    """

    @around(_WORKER, "_reap_expired_send_leases")
    def _(original, worker, done):
        now = sys.modules[f"{_NIXL}.base_worker"].time.perf_counter()
        leases = list(worker._reqs_to_send.items())
        shielded = dict(leases[next((at for at, lease in enumerate(leases) if lease[1] > now), len(leases)) :])
        worker._reqs_to_send = {request: end for request, end in leases if request not in shielded}
        original(worker, done)
        worker._reqs_to_send |= shielded


def _serve(choice, runner):
    scheduler = resolve_name(_SCHEDULER)
    construct = scheduler.__init__

    def with_bug(*arguments, **options):
        mock.patch.stopall()
        if name := Path(choice).read_text():
            BUGS[name]()
        construct(*arguments, **options)

    scheduler.__init__ = with_bug
    sys.path[0] = os.path.dirname(runner)
    runpy.run_path(runner, run_name="__main__")


if __name__ == "__main__":
    _serve(*sys.argv[1:])
