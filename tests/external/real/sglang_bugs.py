"""Mended bugs of SGLang, put back at run time. Each is named after its pull request in sgl-project/sglang.

`python sglang_bugs.py CHOICE RUNNER` runs the target's runner. Each scheduler that it forks gets the bug that the file
CHOICE names at that moment, so one import of SGLang serves them all.
"""

import os
import runpy
import sys
from functools import wraps
from importlib import import_module
from pathlib import Path
from unittest import mock

BUGS = {}
_SCHEDULER = "managers.scheduler:Scheduler"
_ADDER = "managers.scheduler_components.prefill_admission:PrefillAdder"
_RETIRER = "managers.scheduler_components.request_retirer:RequestRetirer"
_PREALLOC = "disaggregation.decode:DecodePreallocQueue"
_TRANSFERS = "disaggregation.decode:DecodeTransferQueue"


def bug(function):
    BUGS[function.__name__] = function
    return function


def find(place):
    module, _, name = place.partition(":")
    module = import_module(f"sglang.srt.{module}")
    return getattr(module, name) if name else module


def around(place, name):
    """Replace a function by the decorated one, which gets the original as its first argument."""

    def install(patch):
        owner = find(place)
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *arguments, **options: patch(original, *arguments, **options)))

    return install


def skip(place, name):
    around(place, name)(lambda *arguments, **options: None)


def role():
    return find("runtime_context").get_disagg().disaggregation_mode


def whole_pages(tokens, page_size):
    return tokens + -tokens % page_size


# Admission


@bug
def pr7397_budget_counts_tokens_not_pages():
    """Admission charged a batch's members their tokens, though each takes whole pages."""
    around(_ADDER, "_storage_tokens")(lambda _, adder, tokens, **__: tokens)
    around("mem_cache.prefill_budget:PrefillBudget", "ceil_paged_tokens")(lambda _, budget, tokens: tokens)


@bug
def pr7434_forecast_forgets_generated_tokens():
    """With `ignore_eos`, a retracted request was priced by its prompt, though it also recomputes its output."""

    @around(_ADDER, "_paged_input")
    def _(original, adder, req):
        todo = whole_pages(len(req.full_untruncated_fill_ids) - req.prefix_len, adder.page_size)
        return original(adder, req) - todo + whole_pages(len(req.origin_input_ids), adder.page_size)


@bug
def pr22495_admission_omits_the_spare_page():
    """The test for admission left out the spare page that the budget is then charged."""

    @around(_ADDER, "_prefill_charge")
    def _(original, adder, req):
        tokens, slots = original(adder, req)
        return tokens - adder.page_size, slots


@bug
def pr25126_output_is_not_cut_to_the_pool():
    """An output was cut only to the context, so a request that nearly fills the pool was queued and never admitted."""

    @around("mem_cache.allocator.base:BaseTokenToKVPoolAllocator", "max_new_tokens_for_memory")
    def _(original, allocator, input_tokens, max_new_tokens, **_):
        return max_new_tokens


@bug
def pr23006_chunk_waits_for_its_own_slot():
    """An inverted test held back a part-prefilled request when no slot was free, though it has one."""

    @around(_SCHEDULER, "_get_new_batch_prefill_raw")
    def _(original, scheduler, prefill_delayer_single_pass, running_batch):
        if scheduler.chunked_req is not None and scheduler.get_num_allocatable_reqs(len(running_batch.reqs)) <= 0:
            return None, running_batch
        return original(scheduler, prefill_delayer_single_pass, running_batch)


@bug
def pr23138_empty_batch_stays_full():
    """Requests without output that had filled the batch left it marked as full, and nothing was admitted again."""

    @around(_SCHEDULER, "get_next_batch_to_run")
    def _(original, scheduler, running_batch, last_batch):
        if not (running_batch.batch_is_full and running_batch.is_prefill_only and last_batch is None):
            return original(scheduler, running_batch, last_batch)
        with mock.patch.object(scheduler, "_get_new_batch_prefill_raw", return_value=(None, running_batch)):
            plan = original(scheduler, running_batch, last_batch)
        running_batch.batch_is_full = True
        return plan


# The cache and retraction


@bug
def pr984_chunk_makes_no_progress_without_a_tree():
    """With the radix cache off, a computed chunk was not added to its request's prefix."""

    @around(_SCHEDULER, "stash_chunked_request")
    def _(original, scheduler, req):
        if not scheduler.disable_radix_cache:
            original(scheduler, req)


@bug
def pr4977_retraction_leaks_the_prompts_last_page():
    """A victim's pages were freed from its prompt's end rounded up, so a part-filled page belonged to nobody."""

    @around(_RETIRER, "retract")
    def _(original, retirer, req, **options):
        if retirer.tree_cache.supports_prefix_sharing():
            end = whole_pages(len(req.origin_input_ids), retirer.tree_cache.page_size)
            req.kv.cache_protected_len = max(req.kv.cache_protected_len, end)
        return original(retirer, req, **options)


@bug
def pr11981_retraction_leaks_the_slot_in_flight():
    """With overlap, a victim kept the slot of the step that was still running."""

    @around(_RETIRER, "retract")
    def _(original, retirer, req, **options):
        if req.inflight_steps and role() != "decode":
            req.kv.kv_committed_len -= 1
            req.kv.kv_allocated_len -= 1
        return original(retirer, req, **options)


@bug
def pr9989_retraction_stops_too_soon():
    """Retraction went on until the survivors' tokens fitted, though each may need a whole page."""

    @around("managers.schedule_batch:ScheduleBatch", "new_tokens_required_next_decode")
    def _(original, batch, selected_indices=None):
        needed = original(batch, selected_indices)
        return needed if selected_indices is None else min(needed, len(selected_indices))


@bug
def pr19881_last_request_takes_the_scheduler_down():
    """If the last running request did not fit, the scheduler raised an error instead of failing that request."""

    @around("managers.schedule_batch", "_retract_to_abort")
    def _(original, req, *arguments, **options):
        raise ValueError("no memory for the only running request")


# Handoffs


@bug
def pr7196_victim_asks_for_a_second_transfer():
    """A decode worker queued a victim as a new request, which then waited for a source that had let go of it."""
    around(_PREALLOC, "add")(lambda original, queue, req, **_: original(queue, req))


@bug
def pr8352_abort_misses_the_handoff_queues():
    """An abort looked only at waiting and running requests, and not at those in the four queues of a handoff."""
    skip("disaggregation.prefill:PrefillBootstrapQueue", "_abort")
    skip("disaggregation.prefill:SchedulerDisaggregationPrefillMixin", "_abort_prefill_transfer")
    skip(_PREALLOC, "_abort_prealloc")
    skip(_TRANSFERS, "_abort_receiving")


@bug
def pr9817_abort_leaks_transferred_kv():
    """A request that had its KV and waited to join the batch kept that KV when it was aborted."""

    @around(_SCHEDULER, "_abort_waiting")
    def _(original, scheduler, abort):
        with mock.patch.object(find(_RETIRER.partition(":")[0]), "release_kv_cache"):
            original(scheduler, abort)


@bug
def pr12206_first_token_cannot_stop():
    """A decode worker went on after a first token, made by the source, that should have ended the request."""

    @around("managers.req:Req", "_check_token_based_finish")
    def _(original, req, tokens):
        return (role() != "decode" or len(req.output_ids) > 1) and original(req, tokens)


@bug
def pr17483_abort_leaks_a_metadata_buffer():
    """A request aborted in a prefill worker's waiting queue kept its metadata buffer, until none was left."""

    @around(_SCHEDULER, "_abort_waiting")
    def _(original, scheduler, abort):
        with mock.patch.object(find("disaggregation.prefill"), "maybe_release_metadata_buffer"):
            original(scheduler, abort)


@bug
def pr18705_abort_misses_the_retracted_queue():
    """A decode worker did not abort a request that it had retracted."""
    skip(_PREALLOC, "_abort_retracted")


@bug
def pr33794_resuming_counts_tokens_not_pages():
    """A retracted request was resumed if its tokens fitted, though it takes whole pages."""

    @around(_PREALLOC, "_prealloc_required")
    def _(original, queue, req):
        tokens, windows = original(queue, req)
        length = len(req.origin_input_ids) + max(len(req.output_ids) - 1, 0)
        return tokens - -length % queue.token_to_kv_pool_allocator.page_size, windows


@bug
def pr35049_abort_frees_pages_under_a_transfer():
    """A decode worker freed an aborted request's pages at once, though the source might still be writing them."""
    around(_TRANSFERS, "_defer_release")(lambda _, queue, entry: queue._do_release(entry, entry.metadata_buffer_index))


# Faults that SGLang never had. Each misuses KV in a way of its own.


def resumes_without_its_kv():
    skip("disaggregation.decode", "restore_kv_cache")


def abort_frees_a_shared_page():
    @around(_RETIRER, "release")
    def _(original, retirer, req, **options):
        cache = retirer.tree_cache
        if isinstance(req.finished_reason, find("managers.req_types:FINISH_ABORT")):
            cache.token_to_kv_pool_allocator.free(cache.req_to_token_pool.req_to_token[req.kv.req_pool_idx, :1].long())
        original(retirer, req, **options)


def sends_its_pages_backwards():
    around("disaggregation.prefill", "kv_to_page_indices")(lambda original, *arguments: original(*arguments)[::-1])


def sends_a_chunk_during_its_pass():
    @around("disaggregation.prefill:SchedulerDisaggregationPrefillMixin", "checkpoint_disagg_prefill")
    def _(original, scheduler, req):
        original(scheduler, req)
        if req is scheduler.chunked_req:
            scheduler.send_kv(req)


def hands_on_another_token():
    around("disaggregation.utils:MetadataBuffers", "set_buf")(lambda original, buffers, req: original(buffers, req, 1))


if __name__ == "__main__":
    _, choice, runner = sys.argv
    os.register_at_fork(after_in_child=lambda: (name := Path(choice).read_text()) and globals()[name]())
    sys.path[0] = os.path.dirname(runner)
    runpy.run_path(runner, run_name="__main__")
