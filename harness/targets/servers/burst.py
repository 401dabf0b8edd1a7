"""A burst of requests that reach a paused vLLM in a certain order, so that it batches them as a replay does."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from harness.targets.servers.engine import Body, Stream
from harness.targets.servers.vllm import VllmServer
from harness.workload.request import Scenario

_MOST_REQUESTS = 256


def is_burst(scenario: Scenario) -> bool:
    """Say whether one aggregated worker gets all the requests at once, and nothing else happens."""
    spec, requests = scenario.spec, scenario.requests
    return (
        [pool.workers.initial_workers for pool in spec.pools] == [1]
        and 1 < len(requests) <= min(_MOST_REQUESTS, spec.max_in_flight or _MOST_REQUESTS)
        and not (spec.faults or spec.max_sim_time_ms is not None or scenario.has_turns or scenario.is_graph)
        and len({request.arrival_ms for request in requests}) == 1
    )


class Burst:
    """The server must be paused. It is resumed once it has accepted or refused every request."""

    def __init__(self, server: VllmServer, requests: int, on_resume: Callable[[], None]) -> None:
        self._server, self._left, self._on_resume = server, requests, on_resume
        self._turn = asyncio.Lock()

    async def stream(self, send: Callable[[Body, Callable[[], Awaitable[None]]], Stream], body: Body) -> Stream:
        await self._turn.acquire()
        has_turn = True

        async def pass_on() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn, self._left = False, self._left - 1
                try:
                    await self._server.catch_up()
                    if not self._left:
                        self._on_resume()
                        await self._server.resume()
                finally:
                    self._turn.release()

        try:
            async with aclosing(send(body, pass_on)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            await pass_on()
