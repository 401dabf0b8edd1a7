"""The target that a URL names."""

import asyncio
import logging
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor

from harness.errors import UnsupportedError
from harness.events.log import EventLog
from harness.spec.replay import Disaggregated
from harness.target_names import target_label
from harness.targets.base import TargetOptions, make_header
from harness.targets.http.client import Client, UnreachableError
from harness.targets.http.driver import PATIENCE_S, Driver, Exchange
from harness.targets.http.endpoint import parse_endpoint
from harness.targets.http.events import client_events
from harness.workload.request import Scenario

_VERSION_TIMEOUT_S = 2.0
_WRONG_DOOR = {401, 403, 404, 405, *range(300, 400)}
"""Statuses that are about the URL, the model or the key, and not about the request."""

_log = logging.getLogger("harness")


class HttpTarget:
    def __init__(self, url: str, options: TargetOptions | None = None) -> None:
        self._endpoint, self._name = parse_endpoint(url), target_label(url)
        self._timeout_s = (options or TargetOptions()).timeout_s
        self.starts_cold = self._endpoint.seed is None
        """Whether every run has prompts that the server has not seen."""

    def run(self, scenario: Scenario) -> EventLog:
        if scenario.spec.faults:
            raise UnsupportedError("a URL target cannot inject faults: a client does not see the steps of a handoff")
        if not all(request.output_length for request in scenario.requests):
            raise UnsupportedError("a URL target needs output lengths of at least 1: servers differ on max_tokens 0")
        return _in_thread(self._run(scenario)) if _in_event_loop() else asyncio.run(self._run(scenario))

    async def _run(self, scenario: Scenario) -> EventLog:
        async with Client(self._endpoint) as client:
            model = await client.model(self._timeout_s or PATIENCE_S)
            version = await client.version(_VERSION_TIMEOUT_S)
            served = False

            def give_up_if_unusable(exchange: Exchange) -> None:
                nonlocal served
                error = exchange.error
                served = served or error is None
                if error and (isinstance(error, UnreachableError) or (error.status in _WRONG_DOOR and not served)):
                    raise client.unusable(error)

            driver = Driver(scenario, client, model, timeout_s=self._timeout_s, on_end=give_up_if_unusable)
            await driver.run()
        place = _cache_place(scenario)
        events, observes = client_events(driver, reuse_at=place)
        _warn(list(driver.exchanges.values()), reuse_wanted=place is not None)
        header = make_header(scenario, self._name, "real", observes, version)
        for pool in header["pools"].values():
            # The spec did not set this server up, so its log is not held to the spec's memory.
            del pool["block_size"], pool["num_blocks"]
            # An admission is dated at the send, which says nothing of how many ran at once.
            del pool["max_num_seqs"]
        return EventLog(header | driver.lateness.header(), events)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _in_thread(work: Coroutine[None, None, EventLog]) -> EventLog:
    """For a caller such as a notebook, whose own event loop is running."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    task = loop.create_task(work)
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # Ctrl-C reaches only the caller.
            thread.submit(runner.close)


def _cache_place(scenario: Scenario) -> tuple[str, int | None] | None:
    """Whose hits `cached_tokens` counts, if the replay can be expected to have the same."""
    spec = scenario.spec
    # The server picks its own output, so a later prompt cannot repeat it.
    repeats_output = any(r.output_token_ids or (r.follows and r.follows.extends_prompt) for r in scenario.requests)
    if repeats_output or isinstance(spec.topology, Disaggregated):
        return None
    pool = spec.pools[0]
    alone = pool.workers.initial_workers == pool.role.dp_size == 1 and spec.adapters.scaling.provider == "none"
    return pool.name, 0 if alone else None


def _warn(exchanges: list[Exchange], *, reuse_wanted: bool) -> None:
    if unserved := [exchange for exchange in exchanges if exchange.error]:
        first = unserved[0]
        _log.warning(
            "The server did not serve %d of %d requests. The first was %s: %s",
            *(len(unserved), len(exchanges), first.request.id, first.reason),
        )
    completed = [exchange for exchange in exchanges if exchange.status == "completed"]
    doubts = {
        "no token count for %d of %d replies, so output lengths are unknown": [
            exchange.reply.length is None for exchange in completed
        ],
        "no cached_tokens for %d of %d replies, so reuse is unknown (vLLM needs --enable-prompt-tokens-details)": [
            reuse_wanted and exchange.reply.cached_tokens is None for exchange in completed
        ],
        "more prompt_tokens than were sent for %d of %d replies, so its blocks may be shifted": [
            (exchange.reply.prompt_tokens or 0) > exchange.request.input_length for exchange in completed
        ],
    }
    for text, flags in doubts.items():
        if any(flags):
            _log.warning(f"The server gave {text}.", sum(flags), len(flags))
