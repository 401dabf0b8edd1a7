"""Holds vLLM's schedulers for the harness. A standalone script: its interpreter has vLLM, but maybe not us.

It speaks as `process/rpc.py` describes. It has no clock and decides nothing: it plays the model and the workers' side
of the connector, and reports what the schedulers did.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import traceback
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from importlib import metadata
from typing import Any

Json = dict[str, Any]

_MODEL = {
    "model_type": "llama",
    "architectures": ["HarnessNoModel"],
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 2**62,
    "vocab_size": 4096,
}
_SCHEDULER = "/vllm/v1/core/"
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


class Refused(Exception):
    """vLLM does not accept these settings."""


def load() -> None:
    """Import vLLM, and register a model without layers. It would inspect a real one in a slow subprocess."""
    import torch
    from vllm import ModelRegistry
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import init_none_hash

    class NoModel(torch.nn.Module):  # type: ignore[misc]
        def __init__(self, vllm_config: Any, prefix: str = "") -> None:
            super().__init__()

        def embed_input_ids(self, input_ids: Any) -> None: ...

        def forward(self, input_ids: Any, positions: Any) -> None: ...

        def compute_logits(self, hidden_states: Any) -> None: ...

    ModelRegistry.register_model("HarnessNoModel", NoModel)
    init_none_hash(sha256)


@lru_cache(maxsize=1024)
def model_config(max_model_len: int) -> Any:
    from vllm.config import ModelConfig

    with tempfile.TemporaryDirectory(prefix="harness-vllm-") as folder:
        with open(os.path.join(folder, "config.json"), "w", encoding="utf-8") as file:
            json.dump(_MODEL, file)
        return ModelConfig(
            model=folder, skip_tokenizer_init=True, dtype="float32", max_model_len=max_model_len, enforce_eager=True
        )


def make_schedulers(pool: Json) -> list[Any]:
    import torch
    from vllm import config
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
    from vllm.v1.structured_output import StructuredOutputManager

    size, role = pool["block_size"], _KV_ROLES.get(pool["name"])
    try:
        settings = config.VllmConfig(
            model_config=model_config(pool["max_model_len"]),
            scheduler_config=config.SchedulerConfig(
                max_num_seqs=pool["max_num_seqs"],
                max_num_batched_tokens=pool["max_num_batched_tokens"],
                max_model_len=pool["max_model_len"],
                enable_chunked_prefill=pool["enable_chunked_prefill"],
                is_encoder_decoder=False,
                async_scheduling=False,
            ),
            cache_config=config.CacheConfig(block_size=size, enable_prefix_caching=pool["enable_prefix_caching"]),
            device_config=config.DeviceConfig("cpu"),
            kv_transfer_config=role and config.KVTransferConfig(kv_connector="NixlConnector", kv_role=role),
            kv_events_config=config.KVEventsConfig(enable_kv_cache_events=pool["kv_events"], publisher="null"),
        )
    except ValueError as error:
        raise Refused(str(error)) from None
    # vLLM keeps one block for itself.
    blocks = settings.cache_config.num_gpu_blocks = pool["num_blocks"] + 1
    layer = FullAttentionSpec(block_size=size, num_kv_heads=1, head_size=64, dtype=torch.float32)
    cache = KVCacheConfig(num_blocks=blocks, kv_cache_tensors=[], kv_cache_groups=[KVCacheGroupSpec(["layer"], layer)])
    return [Scheduler(settings, cache, StructuredOutputManager(settings), size) for _ in range(pool["schedulers"])]


class WatchedScheduler:
    """One of vLLM's schedulers. The public methods are those of `RemoteScheduler`."""

    def __init__(self, scheduler: Any, name_of: Callable[[Any], int]) -> None:
        self._scheduler, self._name_of = scheduler, name_of
        self._outputs: dict[str, list[int]] = {}
        self._loaded: set[str] = set()
        """Their computed tokens came through a transfer, and are no cache hit."""
        self._changes: list[Json] = []
        self._in_flight: deque[tuple[Any, list[list[int]]]] = deque()
        """Each batch with the tokens that the model will sample for it."""
        manager = scheduler.kv_cache_manager
        if scheduler.enable_kv_cache_events:
            manager.allocate_slots = self._watched(manager.allocate_slots, by_handoff=False)
            manager.cache_blocks = self._watched(manager.cache_blocks, by_handoff=True)

    def _watched(self, method: Callable[..., Any], by_handoff: bool) -> Callable[..., Any]:
        """Collect KV events after each call that can make them, since they name no request."""

        def call(request: Any, *arguments: Any, **options: Any) -> Any:
            result = method(request, *arguments, **options)
            if events := self._scheduler.kv_cache_manager.take_events():
                change = self._describe(request, events)
                self._changes.append(change | {"by_handoff": by_handoff or options.get("delay_cache_blocks", False)})
            return result

        return call

    def _describe(self, request: Any, events: list[Any]) -> Json:
        from vllm.distributed.kv_events import BlockStored

        removed, stored = [], []
        for event in events:
            names = [self._name_of(block) for block in event.block_hashes]
            if isinstance(event, BlockStored):
                parent = event.parent_block_hash
                first = 0 if parent is None else self._position(request, parent) + 1
                stored += list(enumerate(names, start=first))
            else:
                removed += names
        return {"request": request.request_id, "removed": removed, "stored": stored}

    @staticmethod
    def _position(request: Any, block: bytes) -> int:
        hashes = request.block_hashes
        return next(position for position in reversed(range(len(hashes))) if hashes[position] == block)

    def add(self, request_id: str, prompt: list[int], output: list[int], transfer: Json | None) -> list[int]:
        from vllm import SamplingParams
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher
        from vllm.v1.request import Request

        extra = transfer and {"kv_transfer_params": transfer}
        sampling = SamplingParams(max_tokens=len(output), ignore_eos=True, extra_args=extra)
        hasher = get_request_block_hasher(self._scheduler.block_size, sha256)
        request = Request(request_id, prompt, sampling, None, block_hasher=hasher)
        self._outputs[request_id] = output
        self._scheduler.add_request(request)
        return [self._name_of(block) for block in request.block_hashes if self._scheduler.enable_kv_cache_events]

    def schedule(self) -> Json:
        scheduler = self._scheduler
        plan = scheduler.schedule()
        entering = {new.req_id for new in plan.scheduled_new_reqs} | plan.scheduled_cached_reqs.resumed_req_ids
        chunks, admitted, sampled = [], [], []
        for request_id, count in plan.num_scheduled_tokens.items():
            request = scheduler.requests[request_id]
            end = request.num_computed_tokens
            chunks.append((request.num_prompt_tokens, request.num_tokens, end - count, end))
            sampled.append([self._outputs[request_id][request.num_output_tokens]] if end >= request.num_tokens else [])
            if request_id in entering:
                admitted.append((request_id, 0 if request_id in self._loaded else end - count))
                self._loaded.discard(request_id)
        pulls = plan.kv_connector_metadata.reqs_to_recv if plan.kv_connector_metadata else {}
        self._loaded.update(pulls)
        self._in_flight.append((plan, sampled))
        return {
            "chunks": chunks,
            "admitted": admitted,
            "preempted": sorted(plan.preempted_req_ids or ()),
            "reserved": [(request_id, sum(map(len, pull.local_block_ids))) for request_id, pull in pulls.items()],
            "changes": self._take_changes(),
        }

    def update_from_output(self) -> Json:
        from vllm.v1.outputs import ModelRunnerOutput

        plan, sampled = self._in_flight.popleft()
        ids = list(plan.num_scheduled_tokens)
        result = ModelRunnerOutput(ids, {request_id: at for at, request_id in enumerate(ids)}, sampled)
        answers = self._scheduler.update_from_output(plan, result)
        outputs = [self._output(output) for answer in answers.values() for output in answer.outputs]
        return {"outputs": outputs, "changes": self._take_changes()}

    def _take_changes(self) -> list[Json]:
        changes, self._changes = self._changes, []
        return changes

    def _output(self, output: Any) -> Json:
        ended = output.finish_reason is not None
        if ended:
            del self._outputs[output.request_id]
        return {
            "request": output.request_id,
            "tokens": len(output.new_token_ids),
            "finish": str(output.finish_reason) if ended else None,
            "transfer": output.kv_transfer_params if output.request_id in self._scheduler.requests else None,
        }

    def kv_received(self, request_id: str) -> bool:
        self._tell(finished_recving={request_id})
        return request_id in self._scheduler.finished_recving_kv_req_ids

    def kv_sent(self, request_id: str) -> bool:
        self._tell(finished_sending={request_id})
        return request_id not in self._scheduler.requests

    def _tell(self, **news: set[str]) -> None:
        from vllm.v1.core.sched.output import SchedulerOutput
        from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

        result = ModelRunnerOutput([], {}, kv_connector_output=KVConnectorOutput(**news))
        self._scheduler.update_from_output(SchedulerOutput.make_empty(), result)

    def holdings(self) -> Json:
        pool = self._scheduler.kv_cache_manager.block_pool
        used = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()
        return {"used_blocks": used, "requests": list(self._scheduler.requests)}


def make_cluster(pools: list[Json]) -> dict[str, list[WatchedScheduler]]:
    names: dict[Any, int] = {}

    def name_of(block: Any) -> int:
        return names.setdefault(block, len(names))

    return {
        pool["name"]: [WatchedScheduler(scheduler, name_of) for scheduler in make_schedulers(pool)] for pool in pools
    }


def describe(error: Exception) -> Json:
    """Blame vLLM only for an error that arose in its scheduler, not in this script or in what it builds."""
    frames = traceback.extract_tb(error.__traceback__)
    place = frames[-1]
    owners = [frame.filename for frame in frames if frame.filename == __file__ or _SCHEDULER in frame.filename]
    kind = "error" if owners[-1] != __file__ and not isinstance(error, MemoryError) else "adapter_error"
    return {kind: f"{error!r} in {place.name} ({os.path.basename(place.filename)}:{place.lineno})"}


def main() -> None:
    # vLLM logs to standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)

    def send(message: Json) -> None:
        print(json.dumps({"harness": message}), file=answers, flush=True)

    print(file=answers)  # The interpreter's start-up may have left half a line.
    try:
        version = metadata.version("vllm")
        load()
    except ImportError as error:
        send({"missing": str(error)})
        return
    send({"version": version})
    cluster: dict[str, list[WatchedScheduler]] = {}
    for line in sys.stdin:
        call = json.loads(line)
        try:
            if "pools" in call:
                cluster = make_cluster(call["pools"])
                send({"result": None})
            else:
                rank = cluster[call["pool"]][call["rank"]]
                send({"result": getattr(rank, call["method"])(*call["arguments"])})
        except Refused as error:
            send({"refused": str(error)})
        except Exception as error:
            send(describe(error))


if __name__ == "__main__":
    del sys.path[0]  # This folder's modules must not shadow the interpreter's own.
    main()
