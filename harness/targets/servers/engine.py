"""A running server of a known engine, in that engine's own terms."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Coroutine, Mapping
from math import isfinite
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from harness.rule_sets import EngineType
from harness.targets.http.client import Client, SilenceError, StreamError, UnreachableError
from harness.targets.http.reply import Chunk

Body = Mapping[str, Any]
Stream = AsyncGenerator[Chunk | None]
_Shape = TypeVar("_Shape")

ANSWER_S = 10.0


class Load(NamedTuple):
    requests: int
    """In any of its queues, or running."""
    used_blocks: int
    """Cached blocks that no request holds do not count."""
    prompt_tokens: int
    """Since it started, from all clients."""
    hit_tokens: int | None = None
    """Those of them that it found in its cache, if it counts that."""
    fetched_tokens: int = 0
    """Those that it took from a source, or from a cache elsewhere."""


class Waits(NamedTuple):
    """An engine's own bounds, in seconds."""

    patience_s: float
    """Before this it does not give a handoff up."""
    hold_s: float
    """It keeps blocks no longer than this after their client has gone."""


class Dropped(StreamError):
    """A fault lost this step of a handoff."""


class Steps(Protocol):
    """The proxy's two requests, with the faults that they meet."""

    async def prefill(self, body: Body) -> Chunk:
        """Return the prefill server's whole reply."""

    def decode(self, body: Body) -> Stream:
        """Yield the decode server's chunks."""

    async def reach(self, milestone: str) -> None:
        """Log a step that this engine's protocol shows, and fire the faults that wait for it."""

    def start(self, work: Coroutine[None, None, None]) -> Any:
        """Return a task that ends with the run at the latest."""


class Server(ABC):
    """`describe` fills in what the server says of itself. It only reads."""

    engine_type: ClassVar[EngineType]
    title: ClassVar[str]
    flags: ClassVar[Mapping[str, str]]
    """What makes it show each of: `cache` and `batches` (its settings), `load`, `reuse`, `kv` and `preemptions`."""
    milestones: ClassVar[tuple[str, ...]] = ("arrived", "first_token")
    """The events of a handoff that a proxy sees."""
    decodes_alone: ClassVar[bool] = False
    """Whether a decode server also serves a request that was not handed off."""
    reserved_tokens: ClassVar[int] = 0
    """It refuses a prompt that comes within so many tokens of its context length."""

    def __init__(self, client: Client, model: str) -> None:
        self.client, self.model = client, model
        self.version: str | None = None
        self.settings: dict[str, Any] = {}
        """By key of `engine.rank`, with a dot for a section."""
        if type(limit := client.card.get("max_model_len")) is int and limit > 0:
            self.settings["max_model_len"] = limit
        self.role: str | None = None
        """The only pool that it can serve, if it says so."""
        self.kv_port: int | None = None
        self.unmodelled: str | None = None
        """A feature that makes its cache behave unlike any rule set's."""
        self.is_float32 = self.can_pause = False
        self.has_served = False
        self.sent_tokens = 0
        """The prompt tokens that we have sent it."""

    @abstractmethod
    async def describe(self) -> None: ...

    @abstractmethod
    async def load(self) -> Load | None:
        """Return None if it does not tell. Raises StreamError if it is out of order."""

    @abstractmethod
    async def preemptions(self) -> int | None:
        """Return how many it has made since it started, if it tells."""

    @abstractmethod
    def waits(self, *, hands_off: bool) -> Waits: ...

    @abstractmethod
    def named(self, name: str) -> Body:
        """Return the fields that give a request this id."""

    @abstractmethod
    def hand_off(self, steps: Steps, body: Body) -> Stream:
        """Be the engine's own proxy for one request, with this server as its source."""

    @abstractmethod
    def forged(self, body: Body) -> Body:
        """Return a request for a decode server that claims a handoff which no source has made."""

    async def _fetch(self, path: str, *, is_vital: bool = False) -> bytes:
        """Return nothing if the server lacks the page, or a gateway keeps it from us in whatever way.

        Raises StreamError if the server is gone or silent, or fails to give a page that `is_vital`.
        """
        try:
            return await self.client.read(path, ANSWER_S)
        except StreamError as error:
            is_failure = error.status is None or (error.status >= 500 and error.status != 501)
            if isinstance(error, UnreachableError | SilenceError) or (is_vital and is_failure):
                error.args = (f"{path.partition('?')[0]}: {error}",)
                raise
            return b""

    async def _page(self, path: str, shape: type[_Shape], *, is_vital: bool = False) -> _Shape | None:
        """A page of another form, as another version may write, shows nothing."""
        try:
            return msgspec.json.decode(await self._fetch(path, is_vital=is_vital), type=shape)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return None

    async def _metrics(self, *names: str) -> dict[str, list[Sample]]:
        lines = (await self._fetch("/metrics")).decode(errors="replace").splitlines()
        samples: dict[str, list[Sample]] = {}
        try:
            # Parsing a whole page would take longer than a pass.
            for family in text_string_to_metric_families("\n".join(line for line in lines if line.startswith(names))):
                for sample in family.samples:
                    if isfinite(sample.value):
                        samples.setdefault(sample.name, []).append(sample)
        except ValueError:
            return {}
        return samples


def total(samples: Mapping[str, list[Sample]], name: str) -> float:
    return sum(sample.value for sample in samples.get(name, ()))
