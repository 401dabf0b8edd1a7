"""The table of quirks: where the logs of a rule set may depart from the plain invariants.

Checks read a column of this table, and never ask for the name of a rule set or an engine. It is kept apart from
`rule_sets.py`, which drives the replayer, so that a mistake there cannot excuse itself here.

A pool's row is chosen by the `rules` and `engine_type` in the log's header:

- A rule set without a row has no quirks. It is held to every invariant in full.
- A header that names no rule set means `dynamo-1.5`. Programs were written against those rows, so they never tighten.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Final

from harness.events.values import HandoffOrder
from harness.rule_sets import UNRECORDED_RULES


@dataclass(frozen=True, slots=True)
class Quirks:
    """One engine type under one rule set. Each column names the checks that read it."""

    admits_each_chunk: bool = False
    """Each chunk of a prefill is an admission, and counts the request's earlier chunks as reuse.
    Read by `admission-alternates`, `reuse-needs-caching` and `reuse-was-stored`."""
    chunks_hold_no_slot: bool = False
    """A request that is preempted between chunks may not have counted as running. Read by `max-num-seqs`."""
    matches_first_chunk_only: bool = False
    """Only a prompt's first chunk is looked up, so its hits depend on the rest of the batch.
    Read by `missed-hit` and the `causal` level."""
    reuses_whole_prompt: bool = False
    """A request may get output without computing its prompt's last token. Read by `false-hit`."""
    stores_without_caching: bool = False
    """With prefix caching off, the blocks in use are still announced as stored. Read by `store-needs-caching`."""
    source_stores_on_release: bool = False
    """A handoff's source may store the prompt as late as its release.
    Read by `nothing-after-let-go`, `prompt-gets-stored` and the bounds on hits."""
    transfers_last_block: bool = False
    """A destination may count a prompt's last block as missing although it has it. Read by `missing-matches-cache`."""
    transfers_whole_prompt: bool = False
    """A destination counts the whole prompt as missing, whatever it has. Read by `missing-matches-cache`."""
    reserves_within_pass: bool = False
    """A destination may reserve during a pass, whose stores and evictions show only at its end.
    Read by `missing-matches-cache`."""
    cuts_output_to_memory: bool = False
    """The size of the KV cache limits a prompt and its output.
    Read by `output-complete`, and by reports to tell which replies stopped early."""
    has_unstated_limits: bool = False
    """Requests are refused for limits that the header lacks. Read by `end-has-cause` and `holder-gives-way`."""
    keeps_page_free: bool = False
    """Output is cut so that a page and a token stay free beside the prompt's pages, and a prompt must leave 6 tokens.
    Read by `output-complete` and `end-has-cause`, and by reports to tell which replies stopped early."""
    delivers_due_token: bool = False
    """Under `async_scheduling`, a preempted request still gets the token of the pass that is under way, and may end.
    Read by `work-needs-admission`."""
    retracts_after_abort: bool = False
    """A running request that is aborted stays until its next token, so it may be retracted and admitted again.
    Read by `nothing-after-end`."""
    keeps_source_token: bool = False
    """The source always makes a token, which is the client's first. A request that wants no more ends without a pass,
    and its stores show after its end. Read by `source-one-token` and `nothing-after-end`."""
    has_no_coordinator: bool = False
    """Each side of a handoff acts on its own news, so a source is released by the transfer and not the activation.
    Read by `release-needs-activation`, `handoff-ends` and the rules about leases."""
    waiting_touches_cache: bool = False
    """A request that only waits, or is refused, may change what is evicted next. Read by the `causal` level."""
    abort_wait_ms: float | None = None
    """How long a destination keeps its memory after an abort that nobody answers. Read by `destination-gives-up`."""
    handoff_timeout_ms: float | None = None
    """After how long a side gives up waiting for the other. Read by `end-has-cause`."""
    known_defects: frozenset[str] = frozenset()
    """Invariants that the real system breaks, and the replayer with it. They are reported, and fail nothing."""
    never_preempts: bool = False
    """A promise, and not an excuse: any preemption is a finding. Read by `admission-alternates`."""
    handoff_order: HandoffOrder | None = None
    """The order of a handoff if the header has no `transfer.order`. Read by `handoff-order`."""


_SPARE_TOKENS: Final = 6

_NO_QUIRKS: Final = Quirks()
_DYNAMO: Final = Quirks(source_stores_on_release=True, has_unstated_limits=True)

QUIRKS: Final[Mapping[tuple[str, str | None], Quirks]] = {
    # Logs of real vLLM that name no rule set come here too. The last block and the reservation are its quirks.
    ("dynamo-1.5", "vllm"): replace(
        _DYNAMO, transfers_last_block=True, reserves_within_pass=True, handoff_order="source_first"
    ),
    ("dynamo-1.5", "sglang"): replace(
        _DYNAMO,
        admits_each_chunk=True,
        chunks_hold_no_slot=True,
        matches_first_chunk_only=True,
        reuses_whole_prompt=True,
        stores_without_caching=True,
        handoff_order="destination_first",
    ),
    ("dynamo-1.5", "trtllm"): replace(
        _DYNAMO, reuses_whole_prompt=True, cuts_output_to_memory=True, never_preempts=True, handoff_order="source_first"
    ),
    # The header does not say which engine it is. Invariants that read any other column are then not observable.
    ("dynamo-1.5", None): replace(
        _DYNAMO, chunks_hold_no_slot=True, matches_first_chunk_only=True, reuses_whole_prompt=True
    ),
    ("dynamo-1.6", "vllm"): replace(_DYNAMO, handoff_order="source_first"),
    ("dynamo-1.6", "sglang"): replace(_DYNAMO, chunks_hold_no_slot=True, handoff_order="destination_first"),
    ("dynamo-1.6", "trtllm"): replace(
        _DYNAMO,
        transfers_whole_prompt=True,
        reuses_whole_prompt=True,
        cuts_output_to_memory=True,
        never_preempts=True,
        handoff_order="source_first",
    ),
    ("vllm-0.36", "vllm"): Quirks(
        transfers_last_block=True,
        reserves_within_pass=True,
        delivers_due_token=True,
        has_no_coordinator=True,
        known_defects=frozenset({"source-told", "renewal-has-use"}),
        handoff_order="source_first",
    ),
    ("sglang-1.0", "sglang"): Quirks(
        reserves_within_pass=True,
        keeps_page_free=True,
        retracts_after_abort=True,
        keeps_source_token=True,
        waiting_touches_cache=True,
        has_no_coordinator=True,
        abort_wait_ms=30_000.0,
        handoff_timeout_ms=300_000.0,
        known_defects=frozenset({"holder-gives-way"}),
        handoff_order="destination_first",
    ),
}


def quirks_of(pool: Mapping[str, Any]) -> Quirks:
    """Return the row for a pool's entry in a log's header."""
    return QUIRKS.get((pool.get("rules", UNRECORDED_RULES), pool.get("engine_type")), _NO_QUIRKS)


def length_limit(pool: Mapping[str, Any], prompt: int) -> int | None:
    """Return the most tokens that this prompt and its output may have in a pool, or None if the header has no limit."""
    quirks, size = quirks_of(pool), pool.get("block_size", 0)
    memory: int = pool.get("num_blocks", 0) * size
    longest: int | None = pool.get("max_model_len")
    if quirks.cuts_output_to_memory and memory:
        return min(memory, longest or memory)
    if quirks.keeps_page_free and memory:
        room = memory - -prompt % size - size - 1
        return room if longest is None else min(room, longest)
    return longest


def surely_fits(pool: Mapping[str, Any], prompt: int, output: int, *, preempted: bool) -> bool:
    """Return whether a pool's header leaves it no ground to refuse the request, or to fail it when it runs alone."""
    size, context = pool.get("block_size", 1), pool.get("max_model_len") or inf
    memory, length = pool.get("num_blocks", inf) * size, min(prompt + output, context)
    admitted = length if preempted else prompt
    if not quirks_of(pool).keeps_page_free:
        return bool(prompt < context and length <= memory and admitted <= pool.get("max_unchunked_tokens", inf))
    unused = size - 1 if preempted else -prompt % size
    return bool(
        prompt + _SPARE_TOKENS <= min(context, memory)
        # An output that fills all the room, or is cut to it, may never be admitted.
        and length < memory - unused - size - 1
        and admitted + unused + pool.get("reserved_decode_tokens", 0) <= memory
    )
