"""What a stream of completion chunks says, and what it leaves unknown."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Chunk = dict[str, Any]


class Piece(NamedTuple):
    """A chunk that has a choice."""

    t_ms: float
    has_text: bool
    finishes: bool
    tokens: int | None
    """How many tokens it holds, if it lists their ids."""


@dataclass(slots=True)
class Reply:
    pieces: list[Piece] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None

    def take(self, chunk: Chunk, now: float) -> bool:
        """Whether the chunk brought any output or ended it."""
        if isinstance(usage := chunk.get("usage"), dict):
            self.prompt_tokens = _count(usage.get("prompt_tokens"), self.prompt_tokens)
            self.completion_tokens = _count(usage.get("completion_tokens"), self.completion_tokens)
            self.cached_tokens = _count(_inside(usage, "prompt_tokens_details", "cached_tokens"), self.cached_tokens)
        choices = chunk.get("choices")
        if not (isinstance(choices, list) and choices and isinstance(choice := choices[0], dict)):
            return False
        ids = choice.get("token_ids") or _inside(chunk, "nvext", "completion_token_ids")
        finishes = bool(choice.get("finish_reason"))
        if finishes:
            self.finish_reason = str(choice["finish_reason"])
        self.pieces.append(Piece(now, bool(choice.get("text")), finishes, len(ids) if isinstance(ids, list) else None))
        return True

    @property
    def length(self) -> int | None:
        """The tokens generated, if the server has said. Listed ids are what arrived, so they overrule `usage`."""
        listed = self._listed()
        return self.completion_tokens if listed is None else len(listed)

    def token_times(self) -> list[float] | None:
        """When each token came; None unless the chunks list their tokens or are exactly as many."""
        if (listed := self._listed()) is not None:
            return listed
        # A token may have no text: it is special, or part of a character.
        with_empty = [piece.t_ms for piece in self.pieces if piece.has_text or not piece.finishes]
        return next((times for times in (self.text_times(), with_empty) if len(times) == self.completion_tokens), None)

    def text_times(self) -> list[float]:
        """Each stands for one token or more."""
        return [piece.t_ms for piece in self.pieces if piece.has_text]

    def _listed(self) -> list[float] | None:
        if any(piece.has_text and not piece.tokens for piece in self.pieces):
            return None
        return [piece.t_ms for piece in self.pieces for _ in range(piece.tokens or 0)] or None


def _count(value: object, otherwise: int | None) -> int | None:
    return value if type(value) is int and value >= 0 else otherwise


def _inside(outer: dict[str, Any], name: str, key: str) -> object:
    inner = outer.get(name)
    return inner.get(key) if isinstance(inner, dict) else None
