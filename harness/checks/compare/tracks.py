"""A comparison is a set of tracks: pairs of event sequences, one from each log, that must be equal."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import inf
from operator import itemgetter
from typing import Any, TypeVar

from harness.checks.history import TOLERANCE_MS, History, Worker, all_requests, close, common_requests, worker_of
from harness.checks.requests import grouped
from harness.checks.verdict import AFTER, BEFORE, Finding, excerpt, shown
from harness.events.log import Event, Observation, hidden_fields, without_hidden
from harness.events.normalize import canonical_order

Key = TypeVar("Key", bound=Hashable)

_AT_A_TIME = 512


@dataclass(frozen=True, slots=True)
class Track:
    """The events of one request, or of one worker, on both sides."""

    request: str | None
    expected: Sequence[Event]
    actual: Sequence[Event]


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first position at which a track's two sides differ."""

    track: Track
    position: int

    @property
    def events(self) -> tuple[Event | None, Event | None]:
        expected, actual = self.track.expected[self.position :], self.track.actual[self.position :]
        return expected[0] if expected else None, actual[0] if actual else None

    def time_ms(self, *, shared_clock: bool) -> float:
        """When the runs diverge: on the expected side's clock, unless both clocks are the same."""
        expected, actual = self.events
        if shared_clock:
            return float(min(event["t_ms"] for event in (expected, actual) if event))
        latest = expected or (self.track.expected[-1] if self.track.expected else None)
        return latest["t_ms"] if latest else inf


class Comparable:
    """Turns a log's events into those that both logs can show, with blocks named so that the names agree across logs.

    A block is called after the first request that has it, and its position there: `r3[0]`. Numbering by first
    appearance would not do, since one race or one extra block would shift every later name.
    """

    def __init__(self, history: History, shared: Observation, turns: "_Turns | None") -> None:
        self._hidden = hidden_fields(shared)
        self._has_blocks = turns is not None
        self._origins: dict[int, tuple[int, str, int]] = {}
        """For each block: its giver's precedence, the giver, and its position less its number. A run shares one."""
        if turns:
            self._find_origins(history, turns)

    def share_names(self, other: "Comparable") -> bool:
        """If both sides give each block the same name, keep one copy of the names. Equal events then stay equal."""
        if agree := self._origins == other._origins:
            self._origins = other._origins
        return agree

    def _find_origins(self, history: History, turns: "_Turns") -> None:
        origins, unplaced = self._origins, Counter[int]()
        for event in without_hidden(history.of("arrived", "kv_stored"), self._hidden):
            request, blocks = event["request"], event.get("blocks")
            if not blocks:
                continue
            precedence, start = turns.precedence(event["kind"], request), event.get("first_block")
            if start is None:
                start = unplaced[precedence]
                unplaced[precedence] += len(blocks)
            origin = precedence, request, start - blocks[0]
            for position, block in enumerate(blocks, start):
                if block not in origins or origins[block][0] > precedence:
                    if origin[2] != position - block:
                        origin = precedence, request, position - block
                    origins[block] = origin

    def __call__(self, events: Iterable[Event]) -> Iterator[Event]:
        events = without_hidden(events, self._hidden)
        return map(self._named, events) if self._has_blocks else iter(events)

    def _named(self, event: Event) -> Event:
        if "blocks" not in event:
            return event
        origins = zip(event["blocks"], map(self._origins.get, event["blocks"]), strict=True)
        return event | {"blocks": [f"{at[1]}[{block + at[2]}]" if at else "unknown" for block, at in origins]}


class _Turns:
    """The order in which requests give names to blocks: by their arrivals, and then by their stores.

    Those that only one log has come last, or a turn would name the blocks that the turn before it generated in both.
    """

    def __init__(self, a: History, b: History) -> None:
        self._turns = {request: turn for turn, request in enumerate(common_requests(a, b))}
        self._in_both = len(self._turns)
        others = sorted(request for request in all_requests(a, b) if request not in self._turns)
        self._turns.update({request: turn for turn, request in enumerate(others, 2 * self._in_both)})

    def precedence(self, kind: str, request: str) -> int:
        turn = self._turns[request]
        return turn if kind == "arrived" else turn + (self._in_both if turn < self._in_both else len(self._turns))


def comparables(a: History, b: History, shared: Observation) -> tuple[Comparable, Comparable]:
    # Logs with the same events cannot part, so their blocks need no names.
    has_names = any("blocks" in fields for fields in shared.values()) and not b.has_events_of(a)
    turns = _Turns(a, b) if has_names else None
    return Comparable(a, shared, turns), Comparable(b, shared, turns)


def paired(
    expected: Iterable[Event], actual: Iterable[Event], key: Callable[[Event], Key]
) -> dict[Key, tuple[list[Event], list[Event]]]:
    """Group both sides' events under each key that either has."""
    ours, theirs = grouped(expected, key), grouped(actual, key)
    return {name: (ours.get(name, []), theirs.get(name, [])) for name in ours | theirs}


def abridged_tracks(expected: Iterable[Event], actual: Iterable[Event], key: Callable[[Event], Key]) -> Iterator[Track]:
    """A timed track for each key, which may be too long to keep, cut down to what lies around its first difference."""
    kept: dict[Key, tuple[list[Event], list[Event]]] = {}
    parted: set[Key] = set()
    sides = iter(expected), iter(actual)
    while more := paired(islice(sides[0], _AT_A_TIME), islice(sides[1], _AT_A_TIME), key):
        for name, (more_ours, more_theirs) in more.items():
            ours, theirs = kept.setdefault(name, ([], []))
            ours += more_ours
            theirs += more_theirs
            if name not in parted:
                position = first_difference(ours, theirs, timed=True)
                in_both = min(len(ours), len(theirs))
                position = in_both if position is None else position
                if position < in_both:
                    parted.add(name)
                del ours[: max(position - BEFORE, 0)], theirs[: max(position - BEFORE, 0)]
            if name in parted:
                del ours[BEFORE + 1 + AFTER :], theirs[BEFORE + 1 + AFTER :]
    return (Track(None, ours, theirs) for ours, theirs in kept.values())


def regrouped(events: Iterable[Event]) -> Iterator[Event]:
    """Join each worker's consecutive KV events of one instant, since grouping is not behaviour."""
    held: dict[Worker, Event] = {}
    for event in events:
        before = held.get(worker := worker_of(event))
        if before and (joined := _joined(before, event)):
            event = joined
        elif before:
            yield before
        held[worker] = event
    yield from held.values()


def _joined_in_place(events: Sequence[Event]) -> list[Event]:
    kept: list[Event] = []
    for event in events:
        if kept and (joined := _joined(kept[-1], event)):
            kept[-1] = joined
        else:
            kept.append(event)
    return kept


def _joined(first: Event, second: Event) -> Event | None:
    if not (first["kind"] == second["kind"] and first["kind"] in ("kv_stored", "kv_removed")):
        return None
    blocks = first.get("blocks", [])
    alike = all(first.get(name) == second.get(name) for name in ("t_ms", "request", "pool", "worker"))
    if not alike or (blocks and "first_block" in first and second["first_block"] != first["first_block"] + len(blocks)):
        return None
    return first | {"blocks": blocks + second["blocks"]} if "blocks" in first else first


def first_divergence(track: Track, *, timed: bool) -> Divergence | None:
    position = first_difference(track.expected, track.actual, timed=timed)
    if position is not None and track.request is not None:
        # The order is fixed regardless of time, so that times within the tolerance cannot upset it.
        track = Track(
            track.request, *(_joined_in_place(canonical_order(side)) for side in (track.expected, track.actual))
        )
        position = first_difference(track.expected, track.actual, timed=timed)
    return None if position is None else Divergence(track, position)


def first_difference(ours: Sequence[Event], theirs: Sequence[Event], *, timed: bool) -> int | None:
    if ours == theirs:
        return None
    for position, (expected, actual) in enumerate(zip(ours, theirs, strict=False)):
        t_ms: float = actual["t_ms"]
        plainly = (not timed or abs(expected["t_ms"] - t_ms) <= TOLERANCE_MS) and {**expected, "t_ms": t_ms} == actual
        if not plainly and _aligned(expected, actual, timed) != actual:
            return position
    return None if len(ours) == len(theirs) else min(len(ours), len(theirs))


def _aligned(expected: Event, actual: Event, timed: bool) -> Event:
    """`expected`, with the other side's times wherever their difference does not count."""
    aligned = expected.copy()
    if not timed or close(expected["t_ms"], actual["t_ms"]):
        aligned["t_ms"] = actual["t_ms"]
    if "duration_ms" in expected and "duration_ms" in actual and close(expected["duration_ms"], actual["duration_ms"]):
        aligned["duration_ms"] = actual["duration_ms"]
    return aligned


def explain(divergence: Divergence, rule: str, names: tuple[str, str]) -> Finding:
    """Describe the divergence: what differs, and each side's events around it."""
    expected, actual = divergence.events
    if expected and actual and expected["kind"] == actual["kind"]:
        changes = _changes(_aligned(expected, actual, rule == "exact"), actual, names)
        message = f"{expected['kind']} differs: {'; '.join(changes.values())}"
        # A different value often moves the time too, and is then the cause.
        field = f"{expected['kind']}.{min(changes, key=lambda name: name == 't_ms')}"
    else:
        kinds = [event["kind"] if event else "nothing more" for event in (expected, actual)]
        message = f"{names[0]} has {kinds[0]} where {names[1]} has {kinds[1]}"
        field = (expected or actual or {})["kind"]
    context = []
    for name, events in zip(names, (divergence.track.expected, divergence.track.actual), strict=True):
        context += [f"{name}:", *excerpt(events, divergence.position)]
    request = divergence.track.request or (expected or actual or {}).get("request")
    return Finding(rule, request, message, context, events=divergence.events, field=field)


def _changes(expected: Event, actual: Event, names: tuple[str, str]) -> dict[str, str]:
    """Describe each field that differs."""
    from deepdiff import DeepDiff  # Slow to import, and needed only where logs part.

    def value(side: Any) -> str:
        return shown(side) if isinstance(side, str | int | float | list | None) else "absent"

    # It would build a node for each of thousands of equal blocks.
    equal = {name for name in expected.keys() & actual.keys() if expected[name] == actual[name]}
    sides = [{name: side[name] for name in side if name not in equal} for side in (expected, actual)]
    tree = DeepDiff(sides[0], sides[1], view="tree", zip_ordered_iterables=True, threshold_to_diff_deeper=0)
    first_in_field: dict[str, tuple[list[Any], Any]] = {}
    for path, change in sorted(
        ((c.path(output_format="list"), c) for kind in tree.values() for c in kind), key=itemgetter(0)
    ):
        first_in_field.setdefault(path[0], (path, change))
    return {
        name: f"{name}{''.join(f'[{index}]' for index in path[1:])} is "
        f"{value(change.t1)} in {names[0]} and {value(change.t2)} in {names[1]}"
        for name, (path, change) in first_in_field.items()
    }
