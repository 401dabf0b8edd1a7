"""The protocol between the driver and a runner, and a runner's main loop.

A runner is a script under an interpreter that has the engine, but maybe not us. So this module needs only the standard
library, and a runner imports it from its own folder. A runner has no clock and decides nothing: it plays the model and
the transfer library, and reports what the engine did.

A turn is `choose` and then `deliver`. Under asynchronous scheduling a rank's queue of batches starts with an empty one
in it, so `deliver` is about the batch that was chosen a turn earlier. A rank rests after two turns with empty steps,
until it has mail or its timer is due.
"""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypedDict

FILLER_TOKEN = 1
"""For the model to sample beyond a request's output. No prompt has it."""
FIRST_TOKEN = 3
"""The workload's tokens are renumbered from here, without gaps, so none is a model's end of text."""

Mail = tuple[str, str, Any]
"""A message, its request and its payload. It may be repeated, or about a request that is long gone.

- `add`, with a `NewRequest`, comes from the proxy, as does `abort`.
- `kv` reaches the destination when a transfer ends, with what the source's `read_kv` said then. The source gets
  `transfer_completed`, with the detail of `start_transfer`. Both get `failed` if the wire breaks.
- Any other is what the other side sent.
"""


class NewRequest(TypedDict):
    prompt: list[int]
    output: list[int]
    """What the model samples, by position. A prefill worker is given all of it too."""
    max_tokens: int
    stop_token: int | None
    """The last of `output`, and none before it, if `max_tokens` is higher."""
    ignore_eos: bool
    priority: int
    """Higher goes first."""
    number: int
    """Its place in the workload."""
    handoff: Any
    """For a destination that comes second: the detail of the source's `held`."""


Notice = tuple[Literal["reserved", "start_transfer", "activated", "freed", "send"], str, Any]
"""A step of a handoff, its request and its detail.

`reserved` has the missing tokens. Either side may `start_transfer`. `send` has a message and its payload, for the other
side. `freed` says that a prefill or decode worker has let go of the request, even if it had no blocks.
"""

Output = tuple[str, int, Literal["held", "completed", "failed", "rejected", "canceled"] | None, Any]
"""A request, its new tokens, its end on this rank if any, and a detail: the reason, or what `held` hands on."""


class KvChange(TypedDict, total=False):
    """Blocks that became findable, or ceased to be. Each copy of a block may be announced."""

    removed: list[int | str]
    stored: list[int | str]
    """Keys of the runner's own, for consecutive blocks of `request` from position `first_block`."""
    request: str
    first_block: int


class Step(TypedDict, total=False):
    """What a call brought about. Whatever is empty may be left out."""

    prefills: list[tuple[int, int, bool]]
    """Of the chosen batch: each prefill's or recomputation's first and end position, and whether it gives a token."""
    sampled: int
    context: int
    """Of the chosen batch: how many requests get a token, and the sum of their end positions."""
    admitted: list[tuple[str, int]]
    """With the reused tokens."""
    preempted: list[str]
    notices: list[Notice]
    outputs: list[Output]
    kv: list[KvChange]
    wrong_kv: list[tuple[str, str]]
    """Each request whose pass or transfer used KV that was not its own, with the reason."""
    hang: str
    """From `deliver`: requests wait here for memory that nothing can free. It has the `state` of `Holdings`."""
    timer_ms: float
    """From `deliver`: when a lease, a heartbeat or a timeout is next due. It is later than now."""


class Holdings(TypedDict):
    used_blocks: int
    requests: list[str]
    state: str
    """Where those requests wait and what for, in the engine's own words. It explains a stall."""


class Rank(Protocol):
    """One scheduler. Mail is in the order of its coming."""

    def choose(self, now_ms: float, mail: list[Mail]) -> Step:
        """Choose a batch, which may be empty."""

    def deliver(self, now_ms: float, mail: list[Mail]) -> Step:
        """Complete the oldest batch, and then take in the news of transfers."""

    def read_kv(self, request: str) -> Any:
        """Return what a transfer that ends now takes from this source, even if it has dropped the request."""

    def holdings(self) -> Holdings: ...

    def close(self) -> None: ...


class Refused(Exception):
    """The engine does not accept these settings."""


class Relayed(Exception):
    """Carries the `describe` of an error in a runner's own child."""


def describe(error: BaseException, engine_folder: str) -> dict[str, str]:
    """Return the answer for an error. The engine is to blame if it arose in the engine's code, not in a runner's."""
    if isinstance(error, Relayed):
        return dict(error.args[0])
    if isinstance(error, Refused):
        return {"refused": str(error)}
    frames = traceback.extract_tb(error.__traceback__)
    ours = os.path.dirname(__file__)
    place = [frame for frame in frames if frame.filename.startswith((ours, engine_folder))][-1]
    text = f"{error!r} in {place.name} ({os.path.basename(place.filename)}:{place.lineno}): {place.line}"
    is_ours = place.filename.startswith(ours) or isinstance(error, MemoryError | ImportError)
    return {"adapter_error" if is_ours else "engine_error": text}


def serve(package: str, load: Callable[[], None], open_rank: Callable[[dict[str, Any]], Rank]) -> None:
    """Answer as `process/rpc.py` describes. `load` imports the engine, and `open_rank` gets a pool's settings."""
    # Engines log to standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)

    def send(message: dict[str, Any]) -> None:
        answers.write(json.dumps({"harness": message}) + "\n")
        answers.flush()

    answers.write("\n")  # The interpreter's start-up may have left half a line.
    from importlib import metadata, util

    found = util.find_spec(package)
    if found is None or found.origin is None:
        send({"missing": f"No module named {package!r}"})
        return
    folder = os.path.dirname(found.origin) + os.sep
    version = next((found.version for found in metadata.distributions(name=package)), "(a checkout)")
    broken = None
    try:
        load()
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(package):
            send({"missing": str(error)})
            return
        broken = describe(error, folder)
    except Exception as error:
        broken = describe(error, folder)
    send({"version": version})
    ranks: dict[str, Rank] = {}
    for line in sys.stdin:
        call = json.loads(line)
        try:
            answer = broken or {"result": _carry_out(call, ranks, open_rank)}
        except Exception as error:
            answer = describe(error, folder)
        # Until a scheduler stands, an error in the engine's code says only that we built it wrongly.
        if "engine_error" in answer and "arguments" not in call:
            answer = {"adapter_error": answer["engine_error"]}
        send(answer)


def _carry_out(call: dict[str, Any], ranks: dict[str, Rank], open_rank: Callable[[dict[str, Any]], Rank]) -> Any:
    if "arguments" in call:
        return getattr(ranks[call["name"]], call["method"])(*call["arguments"])
    for name in [name for name in ranks if name == call.get("name", name)]:
        ranks.pop(name).close()
    if call["method"] == "open":
        ranks[call["name"]] = open_rank(call["settings"])
    return None
