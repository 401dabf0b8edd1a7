"""Bugs in the KV caches, and in what they announce."""

from harness.engine.core import EngineCore
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import KvEvent, stretches
from harness.engine.sglang.dynamo import DynamoSglang
from harness.engine.sglang.memory import PagedMemory
from harness.engine.sglang.page_ref_counts import PageRefCounts
from harness.engine.vllm.block_pool import BlockPool
from harness.engine.vllm.dynamo import DynamoVllm
from harness.engine.vllm.dynamo_trtllm import DynamoTrtllm
from harness.engine.vllm.kv_cache_manager import KvCacheManager
from tests.oracles.faulty.planting import EXPECTATION, bug


@bug(DynamoVllm, "reserve", "store-needs-activation", "handoff/lifecycle.vllm.*")
def vllm_store_before_activation(rank, original, sequence):
    if reserved := original(rank, sequence):
        rank.kv_cache_manager.cache_blocks(sequence, sequence.prompt_length)
    return reserved


@bug(DynamoSglang, "reserve", "store-needs-activation", "handoff/lifecycle.sglang.*")
def sglang_store_before_activation(rank, original, sequence):
    if reserved := original(rank, sequence):
        sequence.num_computed_tokens = sequence.prompt_length
        rank.memory.announce(sequence)
    return reserved


@bug(EngineCore, "activate", "stored-once", "handoff/lifecycle.*")
def store_twice(core, original, sequence):
    effects = original(core, sequence)
    return effects and effects._replace(kv=effects.kv * 2)


@bug(PageRefCounts, "add", "stored-once", "sglang/radix-cache.*")
def every_copy_announced(counts, original, sequence, first, end):
    announced = len(counts._events)
    original(counts, sequence, first, end)
    counts._events[announced:] = [KvEvent(sequence, stretches(sequence.path, first, end))]


@bug(DynamoVllm, "load", "prompt-gets-stored", "handoff/lifecycle.vllm.*")
def activation_announces_nothing(rank, original, sequence):
    original(rank, sequence)
    rank.take_kv_events()


@bug(BlockPool, "evict", "cache-capacity", "engine/eviction.*")
def eviction_not_announced(pool, original, blocks):
    events, pool.events = pool.events, None
    original(pool, blocks)
    pool.events = events


@bug(PageRefCounts, "remove", "removed-was-stored", "sglang/eviction.*")
def eviction_announced_twice(counts, original, *pieces):
    announced = len(counts._events)
    original(counts, *pieces)
    counts._events += counts._events[announced:]


@bug(BlockPool, "free_blocks", "workers-drained", "engine/prefix-reuse.[vt]*")
def partial_block_leaks(pool, original, sequence):
    sequence.blocks = sequence.published
    original(pool, sequence)


@bug(PagedMemory, "release", "workers-drained", "engine/prefix-reuse.sglang")
def prefix_stays_locked(memory, original, sequence):
    if sequence.last_node is not None:
        memory.tree_cache.match_prefix(sequence.path, sequence.published, memory.now())
    original(memory, sequence)


@bug(DynamoVllm, "schedule", "reuse-whole-blocks", "engine/prefix-reuse.[vt]*")
def reuse_off_by_one_token(rank, original):
    batch = original(rank)
    batch.admitted = [(sequence, max(reused - 1, 0)) for sequence, reused in batch.admitted]
    return batch


@bug(DynamoSglang, "schedule", "reuse-was-stored", "engine/prefix-reuse.sglang")
def reuse_off_by_one_block(rank, original):
    batch, size = original(rank), rank.block_size
    batch.admitted = [(s, hit + size * (0 < hit <= s.num_computed_tokens - size)) for s, hit in batch.admitted]
    return batch


@bug(DynamoVllm, "hits_if_it_fits", "false-hit", "engine/fully-cached-prompt.vllm")
def last_block_reused(rank, original, sequence):
    if original(rank, sequence) is None:
        return None
    return rank.block_pool.find_longest_cache_hit(sequence, sequence.num_tokens // rank.block_size)


@bug(DynamoTrtllm, "hits_if_it_fits", "missed-hit", "engine/prefix-reuse.trtllm")
def hits_never_used(rank, original, sequence):
    return None if original(rank, sequence) is None else []


@bug(Scheduler, "add_request", "reuse-needs-caching", "engine/prefix-caching-off.*")
def caching_cannot_be_turned_off(rank, original, sequence):
    (rank.memory if isinstance(rank, DynamoSglang) else rank.kv_cache_manager).enable_caching = True
    original(rank, sequence)


@bug(BlockPool, "evict", EXPECTATION, "engine/eviction-order.*")
def newest_evicted_first(pool, original, blocks):
    def reverse_queue():
        extent = pool._free_block_queue
        while True:
            extent.newer, extent.older = extent.older, extent.newer
            if (extent := extent.older) is pool._free_block_queue:
                return

    reverse_queue()
    original(pool, blocks)
    reverse_queue()


@bug(DynamoVllm, "__init__", "store-needs-caching", "handoff/caching-off.vllm.*")
def destination_caches_regardless(rank, original, *settings):
    original(rank, *settings)
    rank.kv_cache_manager.enable_caching |= rank.role == "decode"


@bug(KvCacheManager, "cache_visible_blocks", "stores-own-blocks", "handoff/partial-block.vllm.*")
def partial_block_stored(manager, original, sequence, num_tokens):
    original(manager, sequence, sequence.blocks * manager._block_size)


@bug(DynamoSglang, "schedule", "reuse-bounded", "engine/fully-cached-prompt.sglang")
def hits_counted_twice(rank, original):
    batch = original(rank)
    batch.admitted = [(sequence, 2 * reused) for sequence, reused in batch.admitted]
    return batch
