"""Says, in SGLang's own terms, what a scheduler holds and why a request waits or fails."""

from __future__ import annotations

import json
from functools import cache
from typing import Any

_WAITING_FOR_MEMORY = ("WAITING", "CHUNKED", "PD_PREALLOC", "PD_RETRACTED")
_LISTED = 3


def rid_of(request: str) -> str:
    """SGLang aborts every request whose id starts with the one it is given. No quoted id is the start of another."""
    return json.dumps(request)


@cache
def request_of(rid: str) -> str:
    return str(json.loads(rid))


def queues(scheduler: Any) -> dict[str, list[Any]]:
    """Return the lists of requests that are not empty, by the names of `ListKind`."""
    return {kind.name: list(reqs) for kind, reqs in scheduler.request_lists().items() if reqs}


def used_tokens(scheduler: Any) -> int:
    allocator = scheduler.token_to_kv_pool_allocator
    return int(allocator.size - allocator.available_size() - scheduler.tree_cache.evictable_size())


def waits_for_itself(scheduler: Any) -> bool:
    """Whether requests wait for memory, and no other has any that it could give back."""
    kinds = queues(scheduler).keys() - {"PD_BOOTSTRAP"}
    return bool(kinds) and kinds.issubset(_WAITING_FOR_MEMORY)


def state(scheduler: Any) -> str:
    size = scheduler.token_to_kv_pool_allocator.size
    memory = (
        f"{size - used_tokens(scheduler)} of {size} KV tokens are free or evictable, in pages of {scheduler.page_size}"
    )
    if prealloc := scheduler.disagg_decode_prealloc_queue:
        memory += f", and num_reserved_decode_tokens is {prealloc.num_reserved_decode_tokens}"
    return "; ".join([*(_queue(kind, reqs) for kind, reqs in queues(scheduler).items()), memory])


def _queue(kind: str, reqs: list[Any]) -> str:
    more = f" and {len(reqs) - _LISTED} more" if len(reqs) > _LISTED else ""
    return f"the {kind} list has {', '.join(map(_request, reqs[:_LISTED]))}{more}"


def _request(req: Any) -> str:
    sampling = req.sampling_params
    facts = [f"prompt {len(req.origin_input_ids)}", f"max_new_tokens {sampling.max_new_tokens}"]
    facts += ["ignore_eos"] if sampling.ignore_eos else []
    facts += [f"{len(req.output_ids)} made"] if req.output_ids else []
    facts += [f"holds {req.kv.kv_allocated_len} KV tokens"] if req.kv.holds_kv else []
    return f"{request_of(req.rid)} ({', '.join(facts)})"


def out_of_memory(scheduler: Any, req: Any) -> str:
    """Explain the failure of the last running request, which has just given back its memory."""
    limit = req.sampling_params.max_new_tokens
    return (
        f"It had made {len(req.output_ids)} of {limit} tokens, and needs {len(req.origin_input_ids) + limit - 1} KV "
        f"tokens in all. Only running requests are retracted, and {state(scheduler)}"
    )
