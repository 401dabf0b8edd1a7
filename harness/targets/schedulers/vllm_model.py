"""Plays vLLM's model runner, for `vllm_runner.py`. It knows of a request only what the scheduler's batches tell it.

In place of KV, each block holds a digest of the tokens that it was computed from. So a pass that reads KV of other
tokens, or none, is found out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple
from urllib.parse import quote, unquote


def engine_id(request: str, pool: str) -> str:
    """As on real servers, the two sides of a handoff know it by different ids. Heartbeats cannot carry a comma."""
    return f"{quote(request)}@{pool}"


def request_of(engine_id: str) -> str:
    return unquote(engine_id.rpartition("@")[0])


class Content(NamedTuple):
    digest: int | None
    """Of all the tokens before `end`. None if it is of no use to anybody."""
    end: int
    origin: str
    """In words."""


NOTHING = Content(None, 0, "no KV: nothing has been computed or loaded there")


class Text:
    """A request's true tokens."""

    def __init__(self, request: str, tokens: list[int], prompt_length: int, block_size: int) -> None:
        self.request, self.tokens, self.prompt_length = request, tokens, prompt_length
        self.digests = list(accumulate(map(hash, enumerate(tokens)), initial=0))
        self.of_blocks = self.digests[block_size::block_size]
        self.origin = f"the KV of {request}"


class Chunk(NamedTuple):
    """A request's part of a batch."""

    text: Text
    blocks: list[int]
    first: int
    end: int


class Memory:
    def __init__(self, block_size: int, report: Callable[[str, str], None]) -> None:
        """`report` is given a request and what is wrong with its KV."""
        self._size, self._report = block_size, report
        self._contents: dict[int, Content] = {}
        self._digests: dict[int, int | None] = {}
        """The same again, for speed."""
        self.loading: dict[int, str] = {}
        """The blocks that a transfer is filling, and for whom."""

    def content(self, block: int) -> Content:
        return self._contents.get(block, NOTHING)

    def fill(self, block: int, content: Content) -> None:
        self._contents[block], self._digests[block] = content, content.digest

    def run(self, chunks: Iterable[Chunk]) -> None:
        """As in an attention layer, all write before any reads. So one may use what another computes in this pass."""
        written = [chunk for chunk in chunks if self._write(chunk)]
        for chunk in written:
            full = chunk.end // self._size
            if list(map(self._digests.get, chunk.blocks[:full])) != chunk.text.of_blocks[:full]:
                for position in range(self._size, chunk.end + 1, self._size):
                    self._read(chunk, position)
            self._read(chunk, chunk.end)

    def _write(self, chunk: Chunk) -> bool:
        (text, blocks, first, end), size = chunk, self._size
        if end > min(len(blocks) * size, len(text.tokens)):
            self._report(text.request, f"its pass computes {end} tokens; it has {len(blocks)} blocks of {size}")
            return False
        if first % size:
            self._read(chunk, first)
        for index in range(first // size, (end - 1) // size + 1):
            if (block := blocks[index]) in self.loading:
                reason = f"its pass writes block {block} while a transfer for {self.loading[block]} is filling it"
                self._report(text.request, reason)
            stop = min(end, (index + 1) * size)
            self.fill(block, Content(text.digests[stop], stop, text.origin))
        return True

    def _read(self, chunk: Chunk, end: int) -> None:
        """Check the block of the token before `end`, up to there."""
        text, index = chunk.text, (end - 1) // self._size
        content = self.content(chunk.blocks[index])
        is_own = content.end < len(text.digests) and content.digest == text.digests[content.end]
        if not (is_own and end <= content.end <= (index + 1) * self._size):
            held = f"its KV only up to token {content.end}" if is_own else content.origin
            span = f"tokens {index * self._size} to {end - 1}"
            self._report(text.request, f"its pass reads {span} from block {chunk.blocks[index]}, which holds {held}")
