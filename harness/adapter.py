"""What a Python adapter is given: one run's requests, its clients, its clock and its log.

This runs under the adapter's interpreter, so it needs only the standard library.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import Any, NoReturn

from harness.errors import UnsupportedError

Json = dict[str, Any]

CLIENTS_EVENTS = ("arrived", "first_token", "token", "fault")
"""What `Run` reports by itself, and so needs no declaring."""

_FIRST_TOKEN = 3
_OWN_PROMPT_STRIDE = 1_000_003
_SPARE_STEPS = 2_000
_POLL_MS = 1.0


@dataclass(frozen=True, slots=True)
class Request:
    """One request of a `Run`. Token ids are numbered from 3 without gaps, so a small vocabulary will do."""

    id: str
    arrival_ms: float
    prompt: list[int]
    output: list[int]
    """The tokens for a stand-in model to sample. A real model need only make as many."""
    row: Json
    """The request as the spec has it."""


class Run:
    """One spec for an adapter's `main`. Any thread may report events."""

    def __init__(self, spec: Json, write: Callable[[Json], None]) -> None:
        self.spec = spec
        """As `harness replay --print-spec` shows it."""
        self.engine: Json = spec["engine"]["rank"]
        """The engine's settings, such as `block_size`."""
        self.requests = _requests(spec)
        self._write, self._lock = write, threading.RLock()
        self._now = 0.0
        self._wall_start: float | None = None
        self._events = self._progress = 0
        self._block_names: dict[Hashable, int] = defaultdict(count().__next__)
        self._tokens: dict[str, int] = defaultdict(int)
        self._clients: _Clients | None = None

    @property
    def now(self) -> float:
        """The time in ms. Add each pass's duration to it, or call `use_wall_clock`."""
        return self._now if self._wall_start is None else (time.monotonic() - self._wall_start) * 1000

    @now.setter
    def now(self, ms: float) -> None:
        if self._wall_start is not None:
            raise ValueError("the wall clock cannot be set")
        self._now = ms

    def use_wall_clock(self) -> None:
        """Start `now` at 0, in real time. Call it when the system is ready."""
        if self._events:
            raise ValueError("call use_wall_clock before the first event")
        self._wall_start = time.monotonic()
        self._write({"clock": "real"})

    def refuse(self, why: str) -> NoReturn:
        """Say that the system cannot run this spec."""
        raise UnsupportedError(why)

    def steps(self) -> Iterator[tuple[list[Request], list[str]]]:
        """Play the clients: until every request has ended, yield those that have arrived and the ids to abort.

        It reports arrivals and cancels, keeps to `max_in_flight` and to sessions, and skips idle time.
        """
        if "max_sim_time_ms" in self.spec or any("play_id" in request.row for request in self.requests):
            self.refuse("`Run.steps` plays no time limit and no graph")
        if any(fault["kind"] != "cancel" or not fault.get("after") for fault in self.spec["faults"]):
            self.refuse("`Run.steps` plays no fault but a `cancel` that comes `after` an event")
        clients = self._clients = _Clients(self.spec, self.requests)
        # A prompt may be computed a token at a time, and again after a preemption, with no token to show for it.
        patience, quiet = _SPARE_STEPS + 2 * sum(len(r.prompt) + len(r.output) for r in self.requests), 0
        while True:
            with self._lock:
                if not (clients.in_flight or clients.to_abort):
                    if not clients.due:
                        return
                    self._now = max(self._now, clients.due[0][0])
                progress, step = self._progress, self._step(clients)
            yield step
            quiet = quiet + 1 if progress == self._progress else 0
            if self._wall_start is not None:
                time.sleep(_POLL_MS / 1000 if quiet else 0)
            elif quiet > patience:
                self.event("stalled", requests=list(clients.in_flight), reason=f"no token in {patience:,} steps")
                return

    def admitted(self, request: str, reused_input_tokens: int | None = None, **fields: Any) -> None:
        """The request joins a batch: at first, and again after each preemption."""
        self.event("admitted", request=request, reused_input_tokens=reused_input_tokens, **fields)

    def preempted(self, request: str, **fields: Any) -> None:
        """The request loses its memory, and waits again."""
        self.event("preempted", request=request, **fields)

    def token(self, request: str, **fields: Any) -> None:
        """The client gets one more token."""
        with self._lock:
            if self._has_hung_up(request):
                return
            index, fields = self._tokens[request], {"t_ms": self.now} | fields
            self._tokens[request] += 1
            if not index:
                self.event("first_token", request=request, **fields)
            self.event("token", request=request, index=index, **fields)

    def end(self, request: str, status: str = "completed", **fields: Any) -> None:
        """The request is `completed`, `rejected` or `failed`. Its `output_length` is that of its tokens."""
        with self._lock:
            if not self._has_hung_up(request):
                self.event(
                    "terminal", request=request, status=status, **{"output_length": self._tokens[request]} | fields
                )
            elif self._clients and request in self._clients.to_abort:
                self._clients.to_abort.remove(request)

    def arrived(self, request: Request, t_ms: float | None = None) -> None:
        """The request enters the system. `steps` calls this itself."""
        lengths = {"input_length": len(request.prompt), "requested_output_length": len(request.output)}
        self.event("arrived", t_ms, request=request.id, blocks=self.blocks(request.prompt), **lengths)

    def blocks(self, tokens: Sequence[int]) -> list[int]:
        """Name the full blocks of a sequence, for `kv_stored` and `kv_removed`."""
        size, names = self.engine["block_size"], [-1]
        with self._lock:
            for end in range(size, len(tokens) + 1, size):
                names.append(self._block_names[names[-1], *tokens[end - size : end]])
        return names[1:]

    def event(self, kind: str, t_ms: float | None = None, **fields: Any) -> None:
        """Report any event, by default at `now`. Fields that are None are left out."""
        with self._lock:
            event = {"t_ms": self.now if t_ms is None else t_ms, "kind": kind}
            event |= {name: value for name, value in fields.items() if value is not None}
            self._events += 1
            # An engine may admit and preempt for ever.
            self._progress += kind in ("arrived", "first_token", "token", "terminal")
            self._write(event)
            if self._clients:
                self._clients.hear(event)

    def _step(self, clients: "_Clients") -> tuple[list[Request], list[str]]:
        now, arrived = self.now, []
        while True:
            self._hang_up(lambda due_ms: due_ms <= now)
            if not clients.due or clients.due[0][0] > now:
                break
            due_ms, _, request = heappop(clients.due)
            arrived.append(clients.in_flight.setdefault(request.id, replace(request, arrival_ms=due_ms)))
            self.arrived(request, due_ms if self._wall_start is None else None)
        to_abort, clients.to_abort = clients.to_abort, []
        return arrived, to_abort

    def _has_hung_up(self, request: str) -> bool:
        """A client may go in the middle of a pass, and then gets nothing of it."""
        self._hang_up(lambda due_ms: due_ms < self.now)
        return bool(self._clients and request in self._clients.gone)

    def _hang_up(self, is_due: Callable[[float], bool]) -> None:
        clients = self._clients
        while clients and clients.cancels and is_due(clients.cancels[0][0]):
            due_ms, request = heappop(clients.cancels)
            if request in clients.in_flight:
                clients.gone.add(request)
                clients.to_abort.append(request)
                self.event("fault", due_ms, request=request, fault="cancel")
                self.event("terminal", due_ms, request=request, status="canceled", output_length=self._tokens[request])


class _Clients:
    """When requests arrive and are canceled, by the rules of `workload/release.py`."""

    def __init__(self, spec: Json, requests: list[Request]) -> None:
        self._slots = spec.get("max_in_flight")
        self._next_turn = {r.row["follows"]["request_id"]: r for r in requests if "follows" in r.row}
        firsts = [request for request in requests if "follows" not in request.row]
        sessions = list(enumerate(sorted(firsts, key=lambda r: r.arrival_ms) if self._slots else firsts))
        self._session_of = {first.id: number for number, first in sessions}
        self.due = [(0.0 if self._slots else r.arrival_ms, number, r) for number, r in sessions[: self._slots]]
        heapify(self.due)
        self._unstarted = sessions[len(self.due) :][::-1]
        self._delays = {(fault["request"], fault["after"]): fault["delay_ms"] for fault in spec["faults"]}
        self.in_flight: dict[str, Request] = {}
        self.cancels: list[tuple[float, str]] = []
        self.gone: set[str] = set()
        self.to_abort: list[str] = []

    def hear(self, event: Json) -> None:
        name, t_ms = event.get("request", ""), event["t_ms"]
        if (delay_ms := self._delays.pop((name, event["kind"]), inf)) < inf:
            heappush(self.cancels, (t_ms + delay_ms, name))
        if event["kind"] != "terminal" or name not in self.in_flight:
            return
        request, turn = self.in_flight.pop(name), self._next_turn.get(name)
        if turn and event.get("status") in ("completed", "rejected"):
            follows = turn.row["follows"]
            if follows["extends_prompt"]:
                turn = replace(turn, prompt=request.prompt + request.output[: event["output_length"]] + turn.prompt)
            due_ms = max(t_ms + follows["delay_ms"], 0.0 if self._slots else turn.arrival_ms)
            heappush(self.due, (due_ms, self._session_of.setdefault(turn.id, self._session_of[name]), turn))
        elif self._unstarted:
            heappush(self.due, (t_ms, *self._unstarted.pop()))


def _requests(spec: Json) -> list[Request]:
    """Make up tokens that share the prefixes which `workload/prompts.py` finds."""
    rows, size = spec["requests"], spec["trace_block_size"]
    token: dict[Hashable, int] = defaultdict(count(_FIRST_TOKEN).__next__)
    hash_token: dict[int, int] = defaultdict(count().__next__)
    any_written = any("input_token_ids" in row for row in rows)
    requests = []
    for index, row in enumerate(rows):
        length, first = row["input_tokens"], _OWN_PROMPT_STRIDE * index
        prompt: Sequence[Hashable]
        if "hash_ids" in row:
            runs = [hash_token[hash_id] for hash_id in row["hash_ids"]]
            prompt = [runs[position // size] for position in range(length)]
        elif any_written:
            prompt = row.get("input_token_ids", range(first, first + length))
        else:
            prompt = [("prompt", index)] * length
        output = row.get("output_token_ids", [("output", index)] * row["output_tokens"])
        prompt_ids, output_ids = ([token[value] for value in values] for values in (prompt, output))
        requests.append(Request(row["id"], row["arrival_time_ms"], prompt_ids, output_ids, row))
    return requests
