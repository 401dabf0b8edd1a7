"""An artifact run, and its result."""

import os
from array import array
from collections.abc import Iterable, Iterator
from struct import Struct
from typing import Any, Final, NamedTuple, get_args

from msgspec.json import encode
from xxhash import xxh3_64_intdigest

from harness.engine.batch import Pass
from harness.engine.core import EngineCore
from harness.engine.polling import PollingCore
from harness.engine.sequence import KvEvent, Sequence
from harness.errors import InputError, UnsupportedError
from harness.replayer.aggregated import AggregatedLoop
from harness.replayer.loop import Progress
from harness.replayer.recorder import Recorder
from harness.routing.policies import Policies
from harness.rule_sets import UNRECORDED_RULES
from harness.spec.messages import shown
from harness.spec.replay import Capture, ReplaySpec
from harness.spec.validation.warnings import ONLY_IN_ARTIFACTS
from harness.tools.artifacts.format import (
    FORMAT,
    VERSION,
    Block,
    Header,
    KvData,
    KvEntry,
    OutputEntry,
    ReplayHashes,
    RequestEntry,
    Stored,
    Visibility,
)
from harness.util.files import current_inputs, write_atomically
from harness.util.gc_pause import gc_paused
from harness.workload.request import Request, Scenario
from harness.workload.token_ids import TokenArray, TokenIds

# Dynamo's block hashes: XXH3, 64 bits, over little-endian words.


_SEED = 1337
_pair = Struct("<QQ").pack


class BlockHashes(NamedTuple):
    """One entry for each full block."""

    local: "array[int]"
    """Of the block's own tokens."""
    chained: "array[int]"
    """Of everything up to the block's end."""


def hash_blocks(tokens: TokenArray, block_size: int) -> BlockHashes:
    data, step = tokens.astype("<u4", copy=False).tobytes(), block_size * 4
    local = array("Q", (xxh3_64_intdigest(data[end - step : end], _SEED) for end in range(step, len(data) + 1, step)))
    chained = local[:1]
    for own in local[1:]:
        chained.append(xxh3_64_intdigest(_pair(chained[-1], own), _SEED))
    return BlockHashes(local, chained)


# Watching one worker of an offline run. What is kept is compact: tokens and hashes are filled in on reading.


NO_TOKEN: Final = -1
GOES_ON, COMPLETED, REFUSED = range(3)


class Change(NamedTuple):
    """A KV event. A chain is the index of a request whose tokens spell its blocks."""

    at_ms: float
    stored_by: int | None
    runs: list[tuple[int, int, int]]
    tail_first: bool


class Signals:
    """Output signals, in columns."""

    def __init__(self) -> None:
        self.times = array("d")
        self.requests = array("l")
        self.positions = array("l")
        """Of the token in its request's output, or `NO_TOKEN`."""
        self.ends = bytearray()

    def add(self, now: float, sequence: Sequence, position: int, end: int) -> None:
        self.times.append(now)
        self.requests.append(_index(sequence))
        self.positions.append(position)
        self.ends.append(end)


def _index(sequence: Sequence) -> int:
    index: int = sequence.owner.request.index
    return index


class Recording(Recorder):
    def __init__(self, *, kv_at_pass_start: bool) -> None:
        super().__init__(Capture())
        self.released: list[tuple[float, Request]] = []
        self.signals = Signals()
        self.changes: list[Change] = []
        self.reused: dict[int, int] = {}
        """By request: the cached tokens that its first admission found."""
        self._kv_at_pass_start = kv_at_pass_start
        self._start_ms = 0.0

    def arrived(self, now: float, request: Request, *_: Any, **__: Any) -> None:
        self.released.append((now, request))

    def pass_started(self, now: float, rank: EngineCore, result: Pass) -> None:
        for sequence, reused in result.chosen.admitted:
            self.reused.setdefault(_index(sequence), reused)
        self._start_ms = now
        if isinstance(rank, PollingCore):
            self._signal(now, result.chosen.finished + result.chosen.refused)
        elif self._kv_at_pass_start:
            self._note(now, result.kv)

    def pass_ended(self, now: float, rank: EngineCore, result: Pass, tick: int) -> None:
        if not self._kv_at_pass_start:
            self._note(now, result.kv)
        elif isinstance(rank, PollingCore):  # It tells of its changes only at the end.
            self._note(self._start_ms, result.kv)
        self._signal(now, result.outputs, result.tokens)

    def _signal(self, now: float, outputs: list[Sequence], tokens: Iterable[tuple[Sequence, int]] = ()) -> None:
        for sequence in outputs:
            if sequence.status == "completed" and not sequence.generated:
                self.signals.add(now, sequence, NO_TOKEN, COMPLETED)
        for sequence, position in tokens:
            last = sequence.status == "completed" and position == sequence.generated - 1
            self.signals.add(now, sequence, position, COMPLETED if last else GOES_ON)
        for sequence in outputs:
            if sequence.status not in (None, "completed"):
                self.signals.add(now, sequence, NO_TOKEN, REFUSED)

    def _note(self, now: float, events: list[KvEvent]) -> None:
        for event in events:
            stored_by = _index(event.stored_by) if event.stored_by else None
            self.changes.append(Change(now, stored_by, event.runs, event.tail_first))


class WorkerArtifacts:
    """What one worker saw and emitted. Each list is in order of occurrence, and is made as it is read."""

    def __init__(self, scenario: Scenario, recording: Recording, visibility: Visibility, warnings: list[str]) -> None:
        self.warnings = warnings
        """About the input, and about deadlocks that the run had to break."""
        self._inputs = current_inputs()
        self._recording = recording
        self._visibility = visibility
        self._rank = scenario.spec.pools[0].rank
        self._requests = {request.index: request for _, request in recording.released}
        self._tokens = TokenIds(scenario, self._requests)
        self._hashes: dict[int, BlockHashes] = {}

    def requests(self) -> Iterator[RequestEntry]:
        """Each request that was released."""
        for now, request in self._recording.released:
            yield {
                "request_id": request.id,
                "observed_at_ms": now,
                "scheduled_ready_at_ms": now,
                "input_length": request.input_length,
                "output_length": request.output_length,
                "replay_hashes": self._replay_hashes(request),
            }

    def outputs(self) -> Iterator[OutputEntry]:
        """Each token, and each end that came without one."""
        signals = self._recording.signals
        unreported = dict(self._recording.reused) if self._rank.rule_set.signals_reuse else {}
        columns = zip(signals.times, signals.requests, signals.positions, signals.ends, strict=True)
        for now, index, position, end in columns:
            yield {
                "request_id": self._requests[index].id,
                "observed_at_ms": now,
                "token_id": None if position == NO_TOKEN else self._tokens.output(index)[position],
                "completed": end != GOES_ON,
                "rejected": end == REFUSED,
                "cached_tokens": unreported.pop(index, None),
            }

    def kv_events(self) -> Iterator[KvEntry]:
        """Each run of blocks that was stored, and each eviction."""
        for number, change in enumerate(self._recording.changes):
            data = self._kv_data(change)
            yield {"observed_at_ms": change.at_ms, "event": {"event_id": number, "dp_rank": 0, "data": data}}

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write one JSON document atomically, with an entry on each line. `-` is standard output."""
        self._inputs.protect(path)
        header: Header = {
            "format": FORMAT,
            "version": VERSION,
            "engine_type": self._rank.backend,
            "block_size": self._rank.block_tokens,
            "kv_event_visibility": self._visibility,
        }
        # As in a golden, so that files from before rule sets still equal fresh ones.
        if self._rank.rule_set.name != UNRECORDED_RULES:
            header["rules"] = self._rank.rule_set.name
        lists: dict[str, Iterable[Any]] = {
            "requests": self.requests(),
            "outputs": self.outputs(),
            "kv_events": self.kv_events(),
            "host_offload_events": (),
        }
        with write_atomically(path) as stream:
            stream.write(encode(header).decode().removesuffix("}"))
            for name, entries in lists.items():
                stream.write(f',\n"{name}":[')
                stream.writelines(f"{',' * bool(n)}\n{encode(entry).decode()}" for n, entry in enumerate(entries))
                stream.write("]")
            stream.write("}\n")

    def _hashes_of(self, index: int) -> BlockHashes:
        if index not in self._hashes:
            self._hashes[index] = hash_blocks(self._tokens.sequence(index), self._rank.block_tokens)
        return self._hashes[index]

    def _replay_hashes(self, request: Request) -> ReplayHashes | None:
        if not self._tokens.from_hash_ids(request.index):
            return None
        hashes, blocks = self._hashes_of(request.index), request.input_length // self._rank.block_tokens
        return {
            "local_block_hashes": hashes.local[:blocks].tolist(),
            "sequence_hashes": hashes.chained[:blocks].tolist(),
        }

    def _kv_data(self, change: Change) -> KvData:
        if change.stored_by is not None:
            return {"stored": self._stored(change.stored_by, change.runs)}
        gone: list[int] = []
        for chain, first, end in change.runs:
            gone += self._hashes_of(chain).chained[first:end][:: -1 if change.tail_first else 1]
        return {"removed": {"block_hashes": gone}}

    def _stored(self, index: int, runs: list[tuple[int, int, int]]) -> Stored:
        local, chained = self._hashes_of(index)
        positions = [position for _, first, end in runs for position in range(first, end)]
        blocks: list[Block] = [{"block_hash": chained[p], "tokens_hash": local[p]} for p in positions]
        if self._rank.emit_kv_token_ids:
            tokens, size = self._tokens.sequence(index), self._rank.block_tokens
            for block, position in zip(blocks, positions, strict=True):
                block["token_ids"] = tokens[position * size : (position + 1) * size].tolist()
        return {"parent_hash": chained[positions[0] - 1] if positions[0] else None, "blocks": blocks}


def record(scenario: Scenario, visibility: Visibility, progress: Progress | None = None) -> WorkerArtifacts:
    if visibility not in get_args(Visibility):
        raise InputError(f"visibility must be native, pass-start or pass-end, not {shown(visibility)}")
    spec = scenario.spec
    if obstacles := list(_obstacles(spec)):
        raise UnsupportedError(*(f"artifacts describe one engine, so they need {what}" for what in obstacles))
    scenario = scenario.capturing(tokens=True, blocks=True)
    # Every engine type publishes at the end of a pass, so that is what `native` means too.
    recording = Recording(kv_at_pass_start=visibility == "pass-start")
    with gc_paused():
        loop = AggregatedLoop(scenario, Policies(), recording, progress)
        loop.run()
    warnings = [warning for warning in scenario.warnings if not warning.endswith(ONLY_IN_ARTIFACTS)]
    return WorkerArtifacts(scenario, recording, visibility, warnings + loop.warnings)


def _obstacles(spec: ReplaySpec) -> Iterator[str]:
    pool, *others = spec.pools
    if others:
        yield "an aggregated topology, not a disaggregated one"
    elif pool.workers.initial_workers > 1:
        yield f"one worker, not {pool.workers.initial_workers}; pass --num-workers 1"
    if pool.role.dp_size > 1:
        yield f"a `dp_size` of 1, not {pool.role.dp_size}"
    if spec.adapters.scaling.provider != "none":
        yield "a run without scaling"
