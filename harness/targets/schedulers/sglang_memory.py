"""What each slot of an SGLang worker's KV cache holds, and the model that reads and writes it.

A token's KV is stood in for by a digest of the tokens up to it. So two requests may share a slot exactly if a real
model would have computed the same for both.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from harness.targets.schedulers import runner_protocol as protocol
else:
    import runner_protocol as protocol

Array = NDArray[np.int64]

_FREE, _UNCOMPUTED, _COMPUTED = 0, 1, 2
_SURPLUS = 4
"""Positions past a request's output. With overlap, SGLang computes one before it knows of the end."""


class Text:
    """One request's tokens, and the KV that belongs at each position."""

    def __init__(self, request: str, new: protocol.NewRequest) -> None:
        self.request, self.number, self.prompt_length = request, new["number"], len(new["prompt"])
        self.tokens: Array = np.array(new["prompt"] + new["output"] + [protocol.FILLER_TOKEN] * _SURPLUS, np.int64)
        mixed = (self.tokens << 32) + np.arange(len(self.tokens))
        for _ in range(2):
            mixed = (mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D
        self.kv: Array = (np.cumsum(mixed) << 2) | _COMPUTED

    def token_at(self, position: int) -> int:
        return int(self.tokens[min(position, len(self.tokens) - 1)])


class Memory:
    """It follows the allocator, and reports to `on_wrong` with a request and a reason."""

    def __init__(self, allocator: Any, on_wrong: Callable[[str, str], None]) -> None:
        self._page_size: int = allocator.page_size
        self._on_wrong = on_wrong
        self._slots: Array = np.zeros(allocator.size + self._page_size, np.int64)
        self._pages = self._slots.reshape(-1, self._page_size)
        self.passes: deque[Array] = deque()
        """For each pass that is launched and has not ended: the slots that it writes."""
        for name in ("alloc", "alloc_extend", "alloc_decode"):
            setattr(allocator, name, self._allocating(getattr(allocator, name)))
        allocator.free = self._freeing(allocator.free, self._page_size)
        allocator.free_page_ids = self._freeing(allocator.free_page_ids, 1)
        # A decode worker keeps a retracted request's KV in host memory.
        cache = allocator.get_kvcache()
        cache.get_cpu_copy = lambda slots, **_: self._slots[slots.numpy()]
        cache.load_cpu_copy = lambda copy, slots, **_: self._slots.put(slots.numpy()[: len(copy)], copy)

    def _allocating(self, allocate: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if (slots := allocate(*arguments, **options)) is not None:
                self._slots[slots.numpy()] = _UNCOMPUTED
            return slots

        return call

    def _freeing(self, free: Callable[..., None], per_page: int) -> Callable[..., None]:
        def call(indices: Any, *arguments: Any, **options: Any) -> None:
            self._pages[indices.numpy() // per_page] = _FREE
            free(indices, *arguments, **options)

        return call

    # Passes

    def compute(self, text: Text, first: int, tokens: Array, slots: Array) -> None:
        """Write the KV of `tokens`, which the pass has from position `first`."""
        end = first + len(tokens)
        if end > len(text.tokens) or (tokens != text.tokens[first:end]).any():
            self._on_wrong(text.request, f"a pass was fed tokens that are not its own, at positions {first} to {end}")
            return
        held = self._slots[slots]
        if (unfit := (held != _UNCOMPUTED) & (held != text.kv[first:end])).any():
            self._report(text, "a pass wrote", first, slots, unfit)
        self._slots[slots] = text.kv[first:end]

    def attend(self, text: Text, slots: Array) -> None:
        """Read a request's KV from its start."""
        own = text.kv[: len(slots)]
        slots = slots[: len(own)]
        if (wrong := self._slots.take(slots, mode="clip") != own).any():
            self._report(text, "a pass read", 0, slots, wrong)

    # Transfers

    def check_computed(self, text: Text, pages: list[int]) -> None:
        """A transfer does not wait for the passes under way."""
        if page := self._in_a_pass(pages):
            self._on_wrong(text.request, f"page {page} was handed to the transfer while a pass was still writing it")

    def read(self, text: Text, first: int, pages: list[int]) -> list[int]:
        """Return the part of the prompt from position `first`, which should be in `pages`."""
        own = text.kv[first : text.prompt_length]
        slots = self._slots_of(pages)[: len(own)]
        held = self._slots[slots]
        if (wrong := held != own[: len(held)]).any():
            self._report(text, "the transfer read", first, slots, wrong)
        return list(held.tolist())

    def write(self, text: Text, first: int, pages: list[int], kv: list[int]) -> None:
        slots = self._slots_of(pages)[: len(kv)]
        if (unfit := self._slots[slots] != _UNCOMPUTED).any():
            self._report(text, "the transfer wrote", first, slots, unfit)
        elif page := self._in_a_pass(pages):
            self._on_wrong(text.request, f"the transfer wrote page {page} while another request's pass was writing it")
        self._slots[slots] = kv[: len(slots)]

    def _slots_of(self, pages: list[int]) -> Array:
        return (np.array(pages, np.int64)[:, None] * self._page_size + np.arange(self._page_size)).ravel()

    def _in_a_pass(self, pages: list[int]) -> int | None:
        written = {page for slots in self.passes for page in (slots // self._page_size).tolist()}
        return next((page for page in pages if page in written), None)

    def _report(self, text: Text, action: str, first: int, slots: Array, wrong: NDArray[np.bool_]) -> None:
        at = int(wrong.argmax())
        slot = int(slots[at])
        held = int(self._slots.take(slot, mode="clip"))
        what = {_FREE: "is free", _UNCOMPUTED: "was never computed"}.get(held, "holds the KV of other tokens")
        self._on_wrong(text.request, f"for position {first + at}, {action} slot {slot}, which {what}")
