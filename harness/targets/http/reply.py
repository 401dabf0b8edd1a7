"""What a stream of completion chunks says, what it leaves unknown, and where it cannot be true."""

from array import array
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec

from harness.util.formatting import counted

Chunk = dict[str, Any]
_Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class ReplyError(Exception):
    """The reply contradicts itself or its request. The message may repeat the server's words."""


class _Details(msgspec.Struct):
    cached_tokens: _Natural | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: _Natural | None = None
    completion_tokens: _Natural | None = None
    total_tokens: _Natural | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    index: int | None = None
    text: str | None = None
    finish_reason: str | None = None
    token_ids: list[_Natural] | None = None
    prompt_token_ids: list[int] | None = None


class _Nvext(msgspec.Struct):
    completion_token_ids: list[_Natural] | None = None


class _Chunk(msgspec.Struct):
    id: str | int | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    nvext: _Nvext | None = None


class Piece(NamedTuple):
    """A chunk that has a choice."""

    t_ms: float
    text_bytes: int
    finishes: bool
    tokens: int | None
    """How many tokens it holds, if it lists their ids."""


@dataclass(slots=True)
class Reply:
    pieces: list[Piece] = field(default_factory=list)
    token_ids: "array[int]" = field(default_factory=lambda: array("Q"))
    """Those that the chunks list."""
    id: str | int | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    """None if absent. Older versions of vLLM and SGLang leave it out when it is 0."""

    def take(self, document: Chunk, now: float, prompt: list[int]) -> bool:
        """Add a chunk, and return whether it brought any output or ended it. Raises ReplyError."""
        try:
            chunk = msgspec.convert(document, _Chunk)
        except msgspec.ValidationError as error:
            raise ReplyError(f"a chunk is malformed: {error}") from None
        self.id = self.id or chunk.id
        if chunk.id and chunk.id != self.id:
            raise ReplyError(f"a chunk of the completion {chunk.id} came in the stream of {self.id}")
        if chunk.usage:
            self._take_usage(chunk.usage, len(prompt))
        if not chunk.choices:
            return False
        choice, *others = chunk.choices
        if others or choice.index:
            raise ReplyError("a chunk holds another choice than the one that was asked for")
        if choice.prompt_token_ids and choice.prompt_token_ids != prompt:
            raise ReplyError("the server ran another prompt: its prompt_token_ids are not the ids that were sent")
        ids = chunk.nvext.completion_token_ids if choice.token_ids is None and chunk.nvext else choice.token_ids
        if self.finish_reason:
            if choice.text or ids:
                raise ReplyError("output came after the finish_reason")
            # Some gateways repeat it beside the usage.
            if choice.finish_reason and not (chunk.usage and choice.finish_reason == self.finish_reason):
                raise ReplyError("the stream has a second finish_reason")
            return False
        self.finish_reason = choice.finish_reason or None
        self.token_ids.extend(ids or ())
        text_bytes = len((choice.text or "").encode(errors="replace"))
        self.pieces.append(Piece(now, text_bytes, bool(self.finish_reason), None if ids is None else len(ids)))
        return True

    def _take_usage(self, usage: _Usage, sent: int) -> None:
        prompt, completion, details = usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details
        if prompt is not None:
            self.prompt_tokens = prompt
            if prompt != sent:
                change = "cut" if prompt < sent else "lengthened"
                raise ReplyError(f"the server {change} the prompt: it counts {prompt} of {sent} tokens")
        if completion is not None:
            self.completion_tokens = completion
            if usage.total_tokens not in (None, sent + completion):
                raise ReplyError(f"usage has total_tokens {usage.total_tokens}, which is not {sent} + {completion}")
        if details and details.cached_tokens is not None:
            self.cached_tokens = details.cached_tokens

    def require_whole(self, wanted: int, *, done: bool) -> None:
        """Raise ReplyError unless the stream, which has ended with `[DONE]` or without, is one whole reply."""
        finish, claimed, length = self.finish_reason, self.completion_tokens, self.length
        if done and not self.pieces:
            raise ReplyError("the stream ended without any output")
        if finish is None:
            raise ReplyError("the stream ended without a finish_reason")
        if not done and claimed is None:
            raise ReplyError("the stream ended without usage or [DONE]")
        if claimed is not None and claimed != length:
            raise ReplyError(f"usage claims {counted(claimed, 'token')}, but the stream {self._evidence()}")
        # With a count, a reply that stopped early is simply a shorter one.
        if finish != "length" and not (finish == "stop" and length is not None and length < wanted):
            raise ReplyError(f"the stream ended with finish_reason {finish}, where ignore_eos leaves only length")

    @property
    def length(self) -> int | None:
        """The tokens generated: the listed ids, or else the count in `usage` if the stream can bear it out."""
        if (listed := self._listed()) is not None:
            return len(listed)
        # Without ids, a chunk may hold a token for each byte of its text, and one that has no text.
        least = sum(piece.tokens or 0 for piece in self.pieces)
        most = sum(piece.tokens or piece.text_bytes + 1 for piece in self.pieces)
        claimed = self.completion_tokens
        return claimed if claimed is not None and max(least, bool(self.text_times())) <= claimed <= most else None

    def token_times(self) -> list[float] | None:
        """Return when each token came; None unless the chunks list their tokens or are exactly as many."""
        if (listed := self._listed()) is not None:
            return listed
        # A token may have no text: it is special, or part of a character.
        with_empty = [piece.t_ms for piece in self.pieces if piece.text_bytes or not piece.finishes]
        return next((times for times in (self.text_times(), with_empty) if len(times) == self.completion_tokens), None)

    def text_times(self) -> list[float]:
        """Return when each chunk of text came. Each stands for one token or more."""
        return [piece.t_ms for piece in self.pieces if piece.text_bytes]

    def _listed(self) -> list[float] | None:
        if any(piece.text_bytes and piece.tokens is None for piece in self.pieces):
            return None
        return [piece.t_ms for piece in self.pieces for _ in range(piece.tokens or 0)] or None

    def _evidence(self) -> str:
        ids = f"lists {counted(sum(piece.tokens or 0 for piece in self.pieces), 'token id')}"
        if self._listed() is not None:
            return ids
        text = counted(sum(piece.text_bytes for piece in self.pieces), "byte")
        return f"{ids} and has {text} of text in {counted(len(self.pieces), 'chunk')}"
