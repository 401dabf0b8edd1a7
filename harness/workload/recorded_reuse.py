"""Prompts that share as much as a server said it had cached. It does not say with which earlier request."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import count, islice
from math import gcd

from harness.workload.measured import Measured
from harness.workload.request import Request

_MOST_IDS = 500_000
_COARSE_BLOCK = 16
"""Where exact counts would take more ids than that, they are rounded down to this."""


def share_prefixes(requests: Sequence[Request], recorded: Sequence[Measured]) -> tuple[int, int]:
    """Give hash ids to requests that are in order of arrival.

    Returns the tokens that an id stands for, and the cached tokens that no earlier request can have left.
    """
    size = gcd(*(measured.reused_tokens for measured in recorded))
    if sum(request.input_length for request in requests) > _MOST_IDS * size:
        size = max(size, _COARSE_BLOCK)
    fresh, unexplained = count(), 0
    sources = _Sources(recorded)
    continued: dict[int, Sequence[int]] = {}
    for index, (request, measured) in enumerate(zip(requests, recorded, strict=True)):
        wanted = min(measured.reused_tokens, request.input_length)
        source = sources.best(index, wanted)
        ids: list[int] = []
        if source is not None:
            prompt = continued.get(source) or requests[source].hash_ids or ()
            ids += prompt[: wanted // size]
        ids += islice(fresh, -(-request.input_length // size) - len(ids))
        request.hash_ids = ids
        if source is not None and wanted > requests[source].input_length:
            continued[source] = _continue(requests[source], ids, wanted // size, size)
        unexplained += max(wanted - (0 if source is None else _whole_length(recorded[source])), 0)
    return size, unexplained


def _whole_length(request: Measured) -> int:
    return request.input_length + request.output_length


def _continue(source: Request, ids: Sequence[int], shared: int, size: int) -> Sequence[int]:
    """Let a request's output be what a later prompt goes on with. Ids count up from 0, so each is its own token."""
    positions = range(source.input_length, source.input_length + source.output_length)
    source.output_token_ids = [ids[at // size] if at // size < shared else 2**31 - 1 for at in positions]
    return max(ids[:shared], source.hash_ids or (), key=len)


class _Sources:
    """Which earlier request a cached prefix most likely came from."""

    def __init__(self, recorded: Sequence[Measured]) -> None:
        self._recorded = recorded
        self._sessions: dict[str | None, int] = {}
        self._prefilling: list[tuple[float, int]] = []
        self._holders: dict[int, int] = {}
        """By length: the last request with a prompt, or a cached prefix, of that many tokens."""
        self._lengths: list[int] = []
        self._longest: int | None = None

    def best(self, index: int, wanted: int) -> int | None:
        """To be asked once for each request, in order."""
        request = self._recorded[index]
        while self._prefilling and self._prefilling[0][0] <= request.arrival_ms:
            self._hold(heappop(self._prefilling)[1])
        # The turn before; or the closest fit among computed prompts; or whatever has the most to give.
        found = self._sessions.get(request.session_id) if request.session_id else None
        if found is None or _whole_length(self._recorded[found]) < wanted:
            at = bisect_left(self._lengths, wanted)
            found = self._holders[self._lengths[at]] if at < len(self._lengths) else self._longest
        self._sessions[request.session_id] = index
        heappush(self._prefilling, (request.arrival_ms + (request.ttft_ms or request.e2e_ms), index))
        if self._longest is None or _whole_length(request) > _whole_length(self._recorded[self._longest]):
            self._longest = index
        return found if wanted else None

    def _hold(self, index: int) -> None:
        request = self._recorded[index]
        for length in (request.reused_tokens, request.input_length):
            if length not in self._holders:
                insort(self._lengths, length)
            self._holders[length] = index


def reuse_in_words(unexplained: int) -> str:
    warm = f", but for {unexplained:,} tokens that it had cached before the recording" if unexplained else ""
    return f"prefixes shared as the server counted{warm}"
