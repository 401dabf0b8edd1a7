"""Holds vLLM's own schedulers, and plays its front end and its engine's loop. `runner_protocol.py` has the calls."""

from __future__ import annotations

import gc
import json
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from harness.targets.schedulers import runner_protocol as protocol
    from harness.targets.schedulers import vllm_model as model
    from harness.targets.schedulers import vllm_wire
else:
    import runner_protocol as protocol
    import vllm_model as model
    import vllm_wire

Json = dict[str, Any]
request_of = model.request_of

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
_NO_LIMIT = 2**30
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_SURPLUS_TOKENS = 8
"""A scheduler that works ahead computes a little beyond a stop token."""
_references = attrgetter("ref_cnt")


def load() -> None:
    """Import vLLM, and register a model without layers. It would inspect a real one in a slow subprocess."""
    import torch
    from vllm import ModelRegistry
    from vllm.platforms import current_platform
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
    # The CPU platform would demand Triton, and turn asynchronous scheduling off.
    type(current_platform).check_and_update_config = staticmethod(lambda _: None)
    gc.freeze()  # Or each full collection would walk all that has been imported.


@cache
def model_config() -> Any:
    from vllm.config import ModelConfig

    with tempfile.TemporaryDirectory(prefix="harness-vllm-") as folder:
        with open(os.path.join(folder, "config.json"), "w", encoding="utf-8") as file:
            json.dump(_MODEL, file)
        return ModelConfig(
            model=folder, skip_tokenizer_init=True, dtype="float32", max_model_len=_NO_LIMIT, enforce_eager=True
        )


def make_config(settings: Json) -> Any:
    from vllm import config

    role, length = _KV_ROLES.get(settings["pool"]), settings["max_model_len"] or _NO_LIMIT
    served = copy(model_config())
    served.max_model_len = length
    try:
        made = config.VllmConfig(
            model_config=served,
            scheduler_config=config.SchedulerConfig(
                max_num_seqs=settings["max_num_seqs"],
                max_num_batched_tokens=settings["max_num_batched_tokens"],
                max_model_len=length,
                is_encoder_decoder=False,
                async_scheduling=settings["async_scheduling"],
                policy=settings["scheduling_policy"],
            ),
            cache_config=config.CacheConfig(
                block_size=settings["block_size"], enable_prefix_caching=settings["enable_prefix_caching"]
            ),
            device_config=config.DeviceConfig("cpu"),
            kv_transfer_config=role
            and config.KVTransferConfig(
                kv_connector="NixlConnector",
                kv_role=role,
                kv_buffer_device="cpu",
                kv_load_failure_policy=settings["kv_load_failure_policy"],
                kv_connector_extra_config={"kv_lease_duration": settings["kv_lease_duration"]},
            ),
            kv_events_config=config.KVEventsConfig(enable_kv_cache_events=settings["kv_events"], publisher="null"),
        )
    except ValueError as error:
        raise protocol.Refused(str(error)) from None
    # vLLM's own check of this against `max_model_len` has been made request by request.
    made.scheduler_config.enable_chunked_prefill = settings["enable_chunked_prefill"]
    made.cache_config.num_gpu_blocks = settings["num_blocks"] + 1  # It keeps one block for itself.
    made.cache_config.kv_cache_layout = "LBHNC"
    return made


def make_cache(config: Any) -> Any:
    import torch
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup

    size, blocks = config.cache_config.block_size, config.cache_config.num_gpu_blocks
    layer = AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    group = KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(layer)})
    return KVCacheConfig(blocks, [], [group], hash_block_size=size, global_kv_cache_groups=(group,))


@dataclass(eq=False)
class _Known:
    """What the front end and the model runner know of a request."""

    text: model.Text
    arrival: int
    delivered: int = 0
    blocks: list[int] = field(default_factory=list)
    admitted_length: int = 0
    is_loaded: bool = False
    """Its transfer has succeeded, and it has not run since."""
    waits_since: int = 0
    """Its place among those that wait for a lease or a transfer."""


class _Requests(dict[str, Any]):
    """The scheduler's table of requests. One leaves it when its blocks are freed."""

    on_freed: Callable[[str], None]

    def __delitem__(self, request: str) -> None:
        super().__delitem__(request)
        self.on_freed(request_of(request))


class VllmRank:
    """A `protocol.Rank`."""

    def __init__(self, settings: Json) -> None:
        from vllm.v1.structured_output import StructuredOutputManager

        config = make_config(settings)
        kv_cache = make_cache(config)
        self._settings, self._size = settings, settings["block_size"]
        self._scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=kv_cache,
            structured_output_manager=StructuredOutputManager(config),
            block_size=self._size,
        )
        self._pool = self._scheduler.kv_cache_manager.block_pool
        self._memory = model.Memory(self._size, self._wrong_kv)
        self._wire = (
            vllm_wire.Wire(config, kv_cache, self._scheduler, self._memory) if settings["pool"] != "agg" else None
        )
        self._known: dict[str, _Known] = {}
        """By vLLM's id."""
        self._serials = count()
        self._too_long: list[tuple[str, protocol.NewRequest]] = []
        self._held: dict[str, list[int]] = {}
        self._wronged: set[str] = set()
        self._in_runner: set[str] = set()
        self._batches: deque[tuple[Any, list[model.Chunk], list[list[int]]]] = deque()
        """vLLM's, with what the model computes and what it samples."""
        if settings["async_scheduling"]:
            self._batches.append((None, [], []))
        self._step: Any = {}
        self._watch()

    def _id(self, request: str) -> str:
        return model.engine_id(request, self._settings["pool"])

    def _note(self, key: str, item: Any) -> None:
        self._step.setdefault(key, []).append(item)

    def _wrong_kv(self, request: str, reason: str) -> None:
        if request not in self._wronged:
            self._wronged.add(request)
            self._note("wrong_kv", (request, reason))

    # What vLLM's results leave out: the order of victims and of releases, and whose blocks were stored

    def _watch(self) -> None:
        scheduler, manager = self._scheduler, self._scheduler.kv_cache_manager
        _after(scheduler, "_preempt_request", lambda request: self._note("preempted", request_of(request.request_id)))
        scheduler.requests = _Requests()
        scheduler.requests.on_freed = self._freed
        if self._settings["kv_events"]:
            for method in ("allocate_slots", "cache_blocks", "free"):
                _after(manager, method, lambda request: self._kv_changed(manager.take_events(), request))
            scheduler.kv_event_publisher.publish = lambda batch: self._kv_changed(batch.events, None)

    def _freed(self, request: str) -> None:
        if self._wire:
            self._note("notices", ("freed", request, None))
            if self._wire.is_reading(request):
                self._wrong_kv(request, "its blocks are freed while its transfer is still filling them")

    def _kv_changed(self, events: list[Any], request: Any) -> None:
        from vllm.distributed.kv_events import BlockStored

        if removed := [key for event in events if not isinstance(event, BlockStored) for key in event.block_hashes]:
            self._note("kv", {"removed": removed})
        for event in events:
            if isinstance(event, BlockStored):
                stored = {"request": request_of(request.request_id), "stored": event.block_hashes}
                stored["first_block"] = _position_after(request, event.parent_block_hash)
                self._note("kv", stored)

    # The front end

    def _take(self, now_ms: float, mail: list[protocol.Mail]) -> None:
        self._step = {}
        if self._wire:
            self._wire.set_clock(now_ms)
        for message, request, payload in mail:
            if message == "add" and len(payload["prompt"]) > self._settings["longest_prompt"]:
                self._too_long.append((request, payload))
            elif message == "add":
                self._add(request, payload)
            elif message == "abort":
                self._abort(request)
            elif self._wire:
                self._wire.receive(message, request, payload)

    def _add(self, request_id: str, new: protocol.NewRequest) -> None:
        try:
            request = self._make_request(request_id, new)
        except Exception as error:
            raise NotImplementedError(f"it does not take our request: {error!r}") from None
        self._scheduler.add_request(request)

    def _make_request(self, request_id: str, new: protocol.NewRequest) -> Any:
        from vllm import SamplingParams
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher
        from vllm.v1.request import Request

        max_tokens, extra = new["max_tokens"], None
        if self._settings["pool"] == "prefill":
            max_tokens, extra = 1, {"kv_transfer_params": {"do_remote_decode": True}}
        elif self._wire:
            self._wire.greet(**new["handoff"])
            extra = {"kv_transfer_params": new["handoff"]["source"]}
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=new["ignore_eos"], extra_args=extra)
        sampling.update_from_generation_config({}, new["stop_token"])
        tokens = new["prompt"] + new["output"] + [protocol.FILLER_TOKEN] * _SURPLUS_TOKENS
        known = _Known(model.Text(request_id, tokens, len(new["prompt"]), self._size), next(self._serials))
        self._known[self._id(request_id)] = known
        hasher = get_request_block_hasher(self._size, sha256)
        return Request(
            self._id(request_id),
            new["prompt"],
            sampling,
            None,
            arrival_time=known.arrival,
            priority=-new["priority"],
            block_hasher=hasher if self._settings["enable_prefix_caching"] else None,
        )

    def _abort(self, request: str) -> None:
        from vllm.v1.request import RequestStatus

        self._scheduler.finish_requests(self._id(request), RequestStatus.FINISHED_ABORTED)

    def _reject(self, request: str, new: protocol.NewRequest) -> None:
        length, limit, blocks = len(new["prompt"]), self._settings["max_model_len"], self._settings["num_blocks"]
        if length >= (limit or _NO_LIMIT):
            reason = f"its {length} prompt tokens leave no room under max_model_len {limit}"
        else:  # A server starts only with a `max_model_len` that its memory holds.
            reason = f"the prompt needs {-(-length // self._size)} blocks, and the worker has {blocks}"
        self._note("outputs", (request, 0, "rejected", reason))
        if new["handoff"]:  # The front end has the scheduler release the source.
            self._add(request, new)
            self._abort(request)
        else:
            self._freed(request)

    # A turn

    def choose(self, now_ms: float, mail: list[protocol.Mail]) -> protocol.Step:
        self._take(now_ms, mail)
        while self._too_long:
            self._reject(*self._too_long.pop(0))
        if self._scheduler.has_requests():
            batch = self._scheduler.schedule()
            self._batches.append((batch, *self._prepare(batch)))
            if self._wire:
                self._launch(self._wire, batch.kv_connector_metadata)
        else:
            self._batches.append((None, [], []))
        self._memory.run(self._batches[0][1])
        step: protocol.Step = self._step
        return step

    def _prepare(self, batch: Any) -> tuple[list[model.Chunk], list[list[int]]]:
        """Bring the block tables up to date, and work out what the pass computes and samples."""
        running, loaded = batch.scheduled_cached_reqs, set()
        for request in batch.finished_req_ids:
            self._in_runner.discard(request)
            known = self._known[request]
            known.text, known.blocks = model.Text(known.text.request, [], 0, self._size), []  # They are large.
        firsts = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for request, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            if blocks:
                self._known[request].blocks = self._known[request].blocks + blocks[0]
        for new in batch.scheduled_new_reqs:
            known, firsts[new.req_id] = self._known[new.req_id], new.num_computed_tokens
            known.blocks, known.admitted_length = list(new.block_ids[0]), len(new.prefill_token_ids)
            self._in_runner.add(new.req_id)
            if list(new.prefill_token_ids) != known.text.tokens[: known.admitted_length]:
                self._wrong_kv(known.text.request, "it is admitted with other tokens than its prompt and its output")
            if known.is_loaded:
                loaded.add(new.req_id)
                self._note("notices", ("activated", known.text.request, None))
            self._note("admitted", (known.text.request, 0 if known.is_loaded else new.num_computed_tokens))
            known.is_loaded = False
        chunks, sampled = [], []
        for request, length in batch.num_scheduled_tokens.items():
            known, first = self._known[request], firsts[request]
            text, end = known.text, first + length
            chunks.append(model.Chunk(text, known.blocks, first, end))
            if first < known.admitted_length - 1 or (first < text.prompt_length and request not in loaded):
                self._note("prefills", (first, end, end >= known.admitted_length))
            sampled.append(
                text.tokens[end : end + 1] or [protocol.FILLER_TOKEN] if end >= known.admitted_length else []
            )
            if not all(map(_references, map(self._pool.blocks.__getitem__, known.blocks))):
                self._wrong_kv(text.request, "its pass uses a block that is on the free list")
        if ends := [chunk.end for chunk, tokens in zip(chunks, sampled, strict=True) if tokens]:
            self._step.update(sampled=len(ends), context=sum(ends))
        return chunks, sampled

    def _launch(self, wire: vllm_wire.Wire, metadata: Any) -> None:
        for request, read in metadata.reqs_to_recv.items():
            if blocks := sum(map(len, read.local_block_ids)):
                self._known[request].waits_since = next(self._serials)
                self._note("notices", ("reserved", request_of(request), blocks * self._size))
        for notice in wire.launch(metadata, lambda request: self._known[self._id(request)].arrival):
            self._note("notices", notice)
        wire.timer_ms()

    def deliver(self, now_ms: float, mail: list[protocol.Mail]) -> protocol.Step:
        self._take(now_ms, mail)
        batch, _, sampled = self._batches.popleft()
        if batch is not None or self._scheduler.has_requests():
            self._update(batch, sampled)
        if self._wire and (timer_ms := self._wire.timer_ms()):
            self._step["timer_ms"] = timer_ms
        step: protocol.Step = self._step
        return step

    def _update(self, batch: Any, sampled: list[list[int]]) -> None:
        from vllm.v1.core.sched.output import SchedulerOutput
        from vllm.v1.outputs import ModelRunnerOutput

        batch = batch or SchedulerOutput.make_empty()
        news: Any = self._wire and self._wire.poll(lambda request: self._known[self._id(request)].waits_since)
        received = (news and news.finished_recving) or []
        for request in received:
            self._known[request].is_loaded = request not in news.failed_recving
        result = ModelRunnerOutput(
            req_ids=list(batch.num_scheduled_tokens), sampled_token_ids=sampled, kv_connector_output=news
        )
        answers = self._scheduler.update_from_output(batch, result)
        outputs = [output for answer in answers.values() for output in answer.outputs]
        if received:  # Failures come in the order of a set.
            outputs.sort(key=lambda output: received.index(output.request_id) if output.request_id in received else -1)
        for output in outputs:
            self._note("outputs", (request_of(output.request_id), len(output.new_token_ids), *self._end_of(output)))

    def _end_of(self, output: Any) -> tuple[str | None, Any]:
        known, tokens = self._known[output.request_id], output.new_token_ids
        request = known.text.request
        position = known.text.prompt_length + known.delivered
        if tokens != known.text.tokens[position : position + len(tokens)]:
            self._wrong_kv(request, f"token {known.delivered} of its output was sampled at another position")
        known.delivered += len(tokens)
        if output.finish_reason is None:
            return None, None
        if str(output.finish_reason) not in ("length", "stop"):
            return "failed", f"vLLM ended it with finish_reason {output.finish_reason}"
        if self._wire is None or self._settings["pool"] == "decode":
            return "completed", None
        if not (source := output.kv_transfer_params):
            return "failed", "vLLM ended its prefill without kv_transfer_params"
        self._held[request], known.waits_since = list(source["remote_block_ids"][0]), next(self._serials)
        return "held", {"source": source, "greeting": self._wire.greeting()}

    # Other calls

    def read_kv(self, request: str) -> Any:
        contents = [(block, self._memory.content(block)) for block in self._held.pop(request)]
        story = ", copied from the prefill worker"
        if self._id(request) not in self._scheduler.requests:
            story += (
                f". That worker had freed the blocks of {request} before the read ended, and the decode worker did not"
                " notice; it takes a lease for renewed as soon as it has sent a heartbeat, even one that is lost"
            )
        return [(block, content._replace(origin=content.origin + story)) for block, content in contents]

    def holdings(self) -> protocol.Holdings:
        requests, total, free = self._scheduler.requests, self._settings["num_blocks"], self._pool.get_num_free_blocks()
        states = [
            f"{request_of(name)} is {one.status.name} with {one.num_computed_tokens} of {one.num_tokens} computed"
            for name, one in list(requests.items())[:4]
        ]
        state = ", ".join([*states, f"and {free} of {total} blocks are free"])
        return {"used_blocks": total - free, "requests": [*map(request_of, requests), *self._leaks()], "state": state}

    def _leaks(self) -> list[str]:
        """Name each request that the scheduler is done with, and that some table still has."""
        gone = self._known.keys() - self._scheduler.requests.keys()
        owners = [self._scheduler, *self._scheduler.kv_cache_manager.coordinator.single_type_managers]
        tables = {
            f"{type(owner).__name__}.{name}": table
            for owner in owners + (self._wire.parts if self._wire else [])
            for name, table in vars(owner).items()
            if isinstance(table, dict | set)
        }
        tables["the model runner, which was never told of its end"] = self._in_runner
        entries = ((str(getattr(key, "request_id", key)), name) for name, table in tables.items() for key in table)
        return sorted(f"{request_of(request)}, in {name}" for request, name in entries if request in gone)

    def close(self) -> None:
        """vLLM's objects have no thread or socket here."""


def _after(subject: Any, method: str, observe: Callable[[Any], None]) -> None:
    """Have each call of a method followed by `observe` of its request."""
    original = getattr(subject, method)

    def watched(request: Any, *arguments: Any, **options: Any) -> Any:
        result = original(request, *arguments, **options)
        observe(request)
        return result

    setattr(subject, method, watched)


def _position_after(request: Any, parent: int | None) -> int:
    from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

    hashes = request.block_hashes
    ends = range(len(hashes), 0, -1) if parent is not None else ()
    return next((end for end in ends if maybe_convert_block_hash(hashes[end - 1]) == parent), 0)


if __name__ == "__main__":
    del sys.path[0]  # This folder's modules must not shadow the interpreter's own.
    protocol.serve("vllm", load, VllmRank)
