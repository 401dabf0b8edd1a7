"""Runs one of SGLang's own event loops, and stops it twice in each turn to answer the driver.

It stops where it looks for requests, until it is told to `choose`, and where it would wait for a pass, until it is told
to `deliver`. Everything else here only watches.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable
from http import HTTPStatus
from importlib import import_module
from itertools import pairwise
from math import inf
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.targets.schedulers import runner_protocol as protocol
    from harness.targets.schedulers import sglang_words as words
    from harness.targets.schedulers.sglang_memory import Memory, Text
    from harness.targets.schedulers.sglang_startup import build_scheduler, replace, srt
    from harness.targets.schedulers.sglang_wire import Wire
else:
    import runner_protocol as protocol
    import sglang_words as words
    from sglang_memory import Memory, Text
    from sglang_startup import build_scheduler, replace, srt
    from sglang_wire import Wire

_SOURCE_HOST, _SOURCE_PORT = "127.0.0.1", 1
"""Only a key: nothing connects to it."""
_TURNS_TO_HANG = 2


def _watch(
    owner: Any, name: str, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
) -> None:
    """Have a method's arguments shown to `before`, and its result and arguments to `after`."""
    method = getattr(owner, name)

    def call(*arguments: Any, **options: Any) -> Any:
        if before:
            before(*arguments, **options)
        result = method(*arguments, **options)
        if after:
            after(result, *arguments, **options)
        return result

    object.__setattr__(owner, name, call)  # Some owners are frozen.


class SteppedLoop:
    def __init__(self, settings: dict[str, Any], exchange: Callable[[Any], Any]) -> None:
        """`exchange` answers the driver's last call, and returns its next."""
        self._exchange, self._role = exchange, settings["role"]
        self._step: defaultdict[str, Any] = defaultdict(list)
        self._is_choosing = False
        self._inbox: list[Any] = []
        self._texts: dict[str, Text] = {}
        self._rooms: dict[int, Text] = {}
        self._streamed: dict[str, int] = {}
        """Each request that has not ended, with the tokens that its client has."""
        self._aborted: set[str] = set()
        self._wronged: set[str] = set()
        self._notes: dict[str, str] = {}
        """What explains a request's failure."""
        self._chunked: Any = None
        self._depths: dict[int | None, int] = {None: -1}
        """The position of each announced block."""
        self._passes_ended = self._idle_turns = 0
        self._wire = Wire(self._role, self._rooms, self._notify)
        if self._role != "agg":
            self._wire.install(f"{_SOURCE_HOST}:{_SOURCE_PORT}")
        scheduler = self._scheduler = build_scheduler(settings, self._on_output)
        self._memory = self._wire.memory = Memory(scheduler.token_to_kv_pool_allocator, self._on_wrong_kv)
        self._take_events = scheduler.tree_cache.take_events
        self._watch_turns(scheduler)
        if settings["kv_events"]:
            replace(scheduler.tree_cache, "take_events", self._note_kv_events)
            _watch(scheduler.tree_cache, "checkpoint", after=lambda _, req, **__: self._note_kv_events(req))
        if self._role != "agg":
            self._watch_handoffs(scheduler)
        if self._role == "decode":
            self._watch_destination(scheduler)

    def run(self) -> None:
        self._scheduler.run_event_loop()

    def _watch_turns(self, scheduler: Any) -> None:
        replace(type(scheduler.request_receiver), "_pull_raw_reqs", self._start_turn)
        replace(scheduler.tp_worker, "forward_batch_generation", self._forward)
        _watch(scheduler, "run_batch", before=self._on_launch)
        _watch(scheduler, "process_batch_result", before=self._end_pass, after=self._on_result)
        _watch(scheduler, "on_idle", before=self._on_idle)
        _watch(scheduler, "process_disagg_prefill_transfer_queue", before=self._end_choice)
        _watch(scheduler, "_add_request_to_queue", before=self._on_queued)
        _watch(scheduler.request_retirer, "abort_retracted", before=self._on_out_of_memory)

    def _watch_handoffs(self, scheduler: Any) -> None:
        self._wire.buffers = scheduler.disagg_metadata_buffers
        for name in ("release", "abort_retracted"):
            _watch(scheduler.request_retirer, name, after=lambda _, req, **__: self._notify_of("freed", req))

    def _watch_destination(self, scheduler: Any) -> None:
        transfers = scheduler.disagg_decode_transfer_queue
        _watch(scheduler.disagg_decode_prealloc_queue, "_publish_destination", before=self._on_reserved)
        _watch(transfers, "_commit_transfer_to_req", after=self._on_committed)
        _watch(scheduler, "get_new_prebuilt_batch", after=self._on_joining)
        # Its clock counts milliseconds, so that a deadline is the very number that the driver waits for.
        replace(srt("disaggregation.decode"), "time", SimpleNamespace(monotonic=lambda: self._wire.now_ms))
        transfers.deferred_kv_release_timeout *= 1000
        loop = self

        class Event(scheduler.device_module.Event):  # type: ignore[misc]
            """On a GPU it is done when the passes before it are. A reservation is not sent sooner."""

            def record(self, stream: Any = None) -> None:
                self._passes = loop._passes_ended + len(loop._memory.passes)

            def query(self) -> bool:
                return loop._passes_ended >= self._passes

        replace(scheduler.device_module, "Event", Event)

    # The driver's calls

    def _answer(self) -> None:
        """Report the step, and wait for the call that starts the next."""
        self._note_kv_events()
        method, *arguments = self._exchange(dict(self._step))
        self._step.clear()
        while method not in ("choose", "deliver"):
            result = self._holdings() if method == "holdings" else self._wire.read(self._texts[arguments[0]])
            method, *arguments = self._exchange(result)
        self._wire.now_ms, mail = arguments
        self._is_choosing = method == "choose"
        for message, request, payload in mail:
            if message == "add":
                self._inbox.append(self._new_request(request, payload))
            elif message == "abort":
                self._aborted.add(request)
                self._inbox.append(srt("managers.io_struct").AbortReq(rid=words.rid_of(request)))
            else:
                self._wire.receive(message, request, payload, self._texts.get(request))

    def _start_turn(self) -> list[Any]:
        self._end_choice()
        if (timer_ms := self._timer_ms()) < inf:
            self._step["timer_ms"] = timer_ms
        self._answer()
        inbox, self._inbox = self._inbox, []
        if inbox:
            self._idle_turns = 0
        return inbox

    def _end_choice(self) -> None:
        if self._is_choosing:
            self._answer()

    def _timer_ms(self) -> float:
        deadlines = list(self._wire.deadlines_ms())
        if transfers := self._scheduler.disagg_decode_transfer_queue:
            deadlines += [deadline for _, _, deadline, *_ in transfers._deferred_releases.items()]
        return min((deadline for deadline in deadlines if deadline > self._wire.now_ms), default=inf)

    def _holdings(self) -> protocol.Holdings:
        scheduler = self._scheduler
        requests = [words.request_of(req.rid) for reqs in words.queues(scheduler).values() for req in reqs]
        if self._role != "agg":
            # SGLang's own check for leaks leaves out the metadata buffers.
            free = set(scheduler.req_to_metadata_buffer_idx_allocator.free_slots)
            requests += [request for row, request in self._wire.row_owners.items() if row not in free]
        return {
            "used_blocks": -(-words.used_tokens(scheduler) // scheduler.page_size),
            "requests": list(dict.fromkeys(requests)),
            "state": words.state(scheduler),
        }

    def _new_request(self, request: str, new: protocol.NewRequest) -> Any:
        room, stop = new["number"] + 1, new["stop_token"]
        self._texts[request] = self._rooms[room] = Text(request, new)
        self._streamed[request] = 0
        sampling = srt("sampling.sampling_params").SamplingParams(
            max_new_tokens=new["max_tokens"],
            ignore_eos=new["ignore_eos"],
            stop_token_ids=stop and [stop],
            temperature=0,
        )
        sampling.normalize(None)
        source = {"bootstrap_host": _SOURCE_HOST, "bootstrap_port": _SOURCE_PORT, "bootstrap_room": room}
        return srt("managers.io_struct").TokenizedGenerateReqInput(
            rid=words.rid_of(request),
            input_text=None,
            input_ids=array("q", new["prompt"]),
            input_embeds=None,
            mm_inputs=None,
            token_type_ids=None,
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            token_ids_logprob=None,
            stream=True,
            **({} if self._role == "agg" else source),
        )

    # Passes

    def _text_of(self, req: Any) -> Text | None:
        """Return None for a refused request. SGLang gives it a prompt of one token, and a pass."""
        return self._texts[words.request_of(req.rid)] if req.origin_input_ids[0] else None

    def _on_launch(self, batch: Any) -> None:
        self._idle_turns = 0
        ends = batch.seq_lens_cpu.tolist()
        if batch.forward_mode.is_extend():
            samples = [req is not batch.chunked_req for req in batch.reqs]
            self._step["prefills"] = list(zip(batch.prefix_lens, ends, samples, strict=True))
            for req, first in zip(batch.reqs, batch.prefix_lens, strict=True):
                if req is not self._chunked and (text := self._text_of(req)):
                    self._step["admitted"].append((text.request, first))
            self._chunked = batch.chunked_req
            ends = [end for req, end in zip(batch.reqs, ends, strict=True) if req is not batch.chunked_req]
        self._step["sampled"], self._step["context"] = len(ends), sum(ends)

    def _forward(self, batch: Any, **_: Any) -> Any:
        """Play the model. It goes by the batch's tensors, as a real one does."""
        ends: list[int] = batch.seq_lens.tolist()
        counts = batch.extend_lens if batch.forward_mode.is_extend() else [1] * len(ends)
        texts = [self._text_of(req) for req in batch.reqs]
        tokens, slots, offset = batch.input_ids.numpy(), batch.out_cache_loc.numpy().copy(), 0
        for text, end, count in zip(texts, ends, counts, strict=True):
            if text:
                self._memory.compute(text, end - count, tokens[offset : offset + count], slots[offset : offset + count])
            offset += count
        self._memory.passes.append(slots)
        table = self._scheduler.req_to_token_pool.req_to_token.numpy()
        for text, end, row in zip(texts, ends, batch.req_pool_indices.tolist(), strict=True):
            if text:
                self._memory.attend(text, table[row, :end])
        sampled = [text.token_at(end) if text else protocol.FILLER_TOKEN for text, end in zip(texts, ends, strict=True)]
        return srt("managers.utils").GenerationBatchResult(
            logits_output=srt("layers.logits_processor").LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=import_module("torch").tensor(sampled),
            can_run_cuda_graph=False,
        )

    def _end_pass(self, batch: Any, result: Any) -> None:
        self._end_choice()
        self._memory.passes.popleft()
        self._passes_ended += 1

    def _on_result(self, _: None, batch: Any, result: Any) -> None:
        failed = self._wire.polls.Failed
        for req in batch.reqs if self._role == "prefill" else ():
            # One whose handoff has failed is released in this same step.
            if req in self._scheduler.disagg_prefill_transfer_queue and req.disagg_kv_sender.poll() != failed:
                self._step["outputs"].append((words.request_of(req.rid), len(req.output_ids), "held", None))

    def _on_idle(self) -> None:
        self._end_choice()
        self._idle_turns = self._idle_turns + 1 if words.waits_for_itself(self._scheduler) else 0
        # In a handoff the other side's timeout would hide it.
        if self._idle_turns >= _TURNS_TO_HANG and not self._inbox:
            self._step["hang"] = words.state(self._scheduler)

    def _on_queued(self, req: Any, is_retracted: bool = False) -> None:
        if is_retracted:
            self._step["preempted"].append(words.request_of(req.rid))

    def _on_out_of_memory(self, req: Any, **_: Any) -> None:
        self._notes[words.request_of(req.rid)] = words.out_of_memory(self._scheduler, req)

    def _on_wrong_kv(self, request: str, reason: str) -> None:
        if request not in self._wronged:
            self._wronged.add(request)
            self._step["wrong_kv"].append((request, reason))

    def _note_kv_events(self, req: Any = None) -> list[Any]:
        """Events name no request, so they are taken after each insert. None is left for SGLang's own publisher."""
        for event in self._take_events():
            hashes = getattr(event, "block_hashes", ())
            if type(event).__name__ == "BlockRemoved":
                if known := [block for block in hashes if self._depths.pop(block, None) is not None]:
                    self._step["kv"].append({"removed": known})
            elif hashes and (text := self._text_of(req)):
                first = self._depths[event.parent_block_hash] + 1
                self._depths.update((block, depth) for depth, block in enumerate(hashes, first))
                self._step["kv"].append({"stored": hashes, "request": text.request, "first_block": first})
        return []

    # What the client gets

    def _on_output(self, output: Any, req: Any = None) -> None:
        if isinstance(output, srt("managers.io_struct").AbortReq):
            self._stream(output.rid, (), output.finished_reason or {"type": "abort"})
        else:
            rows = zip(output.rids, pairwise(output.output_ids_offsets), output.finished_reasons, strict=True)
            for rid, (first, end), finish in rows:
                self._stream(rid, output.output_ids_flat[first:end], finish)

    def _stream(self, rid: str, tokens: Any, finish: dict[str, Any] | None) -> None:
        request = words.request_of(rid)
        if request not in self._streamed:
            return  # SGLang's front end drops it too.
        status, reason = self._ending(request, finish) if finish else (None, None)
        if status == "rejected" or self._role == "prefill":
            tokens = ()
        text = self._texts[request]
        for position, token in enumerate(tokens, text.prompt_length + self._streamed[request]):
            if token != text.token_at(position):
                self._on_wrong_kv(request, f"the client got a token at position {position} that was not sampled for it")
        self._streamed[request] += len(tokens)
        if status:
            del self._streamed[request]
        if tokens or status:
            self._step["outputs"].append((request, len(tokens), status, reason))

    def _ending(self, request: str, finish: dict[str, Any]) -> tuple[str, str | None]:
        if finish["type"] != "abort":
            return "completed", None
        # Even a requested abort has status 500 while the handoff lasts.
        if request in self._aborted:
            return "canceled", None
        code = finish.get("status_code")
        reason = (
            f"SGLang ended it with status {code and int(code)}: {finish.get('message')} {self._notes.get(request, '')}"
        )
        return "rejected" if code == HTTPStatus.BAD_REQUEST else "failed", reason.strip()

    # Handoffs

    def _notify(self, kind: str, request: str, detail: Any) -> None:
        self._idle_turns = 0
        self._step["notices"].append((kind, request, detail))

    def _notify_of(self, kind: str, req: Any, detail: Any = None) -> None:
        self._notify(kind, words.request_of(req.rid), detail)

    def _on_reserved(self, decode_req: Any, *, total_prefix_len: int, fill_len: int, **_: Any) -> None:
        self._notify_of("reserved", decode_req.req, fill_len + -fill_len % self._scheduler.page_size - total_prefix_len)

    def _on_committed(self, _: None, decode_req: Any) -> None:
        if not decode_req.req.finished():
            self._notify_of("activated", decode_req.req)

    def _on_joining(self, batch: Any, *_: Any) -> None:
        for req in batch.reqs if batch else ():
            self._step["admitted"].append((words.request_of(req.rid), 0))
