"""The target that a URL names."""

import asyncio
import logging
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import ceil, log
from typing import Any

from harness.errors import UnsupportedError
from harness.events.log import EventLog, Header
from harness.replayer.header import make_header
from harness.spec.replay import Disaggregated
from harness.spec.sizing import unstated_limits
from harness.targets.base import TargetOptions
from harness.targets.http.client import Client, UnreachableError
from harness.targets.http.driver import DEFAULT_TIMEOUT_S, Driver, InFlightRequest
from harness.targets.http.endpoint import Endpoint, parse_endpoint
from harness.targets.http.observers import client_events
from harness.util.target_names import target_label
from harness.workload.request import Request, Scenario

_VERSION_TIMEOUT_S = 2.0
_SETUP_ERRORS = {401, 403, 404, 405, *range(300, 400)}
"""Statuses that are about the URL, the model or the key, and not about the request."""
_ODDS_AGAINST_CHANCE = 3e8
"""A cache of single tokens finds a few random ids that some other prompt had. Against more, the odds are this long."""
_RESERVED_TOKENS = {"sglang": 6}
"""By a model's `owned_by`: the server refuses a prompt that comes within so many tokens of its context length."""

_log = logging.getLogger("harness")


class HttpTarget:
    def __init__(self, url: str, options: TargetOptions | None = None) -> None:
        self._endpoint, self._name = parse_endpoint(url), target_label(url)
        self._timeout_s = (options or TargetOptions()).timeout_s

    def run(self, scenario: Scenario) -> EventLog:
        if scenario.spec.faults:
            raise UnsupportedError("a URL target cannot inject faults: a client does not see the steps of a handoff")
        if not all(request.output_length for request in scenario.requests):
            raise UnsupportedError("a URL target needs output lengths of at least 1: servers differ on max_tokens 0")
        if any(request.ends_on_stop_token or request.ignore_eos is False for request in scenario.requests):
            raise UnsupportedError("a URL target always sets ignore_eos: a client cannot choose where a model stops")
        return _in_thread(self._run(scenario)) if _in_event_loop() else asyncio.run(self._run(scenario))

    async def _run(self, scenario: Scenario) -> EventLog:
        async with Client(self._endpoint) as client:
            model = await client.model(self._timeout_s or DEFAULT_TIMEOUT_S)
            version = await client.version(_VERSION_TIMEOUT_S)
            served = False

            def give_up_if_unusable(flight: InFlightRequest) -> None:
                nonlocal served
                error = flight.error
                served = served or error is None
                # A server that goes away after it has served has crashed, which is a finding.
                if error and not served and (isinstance(error, UnreachableError) or error.status in _SETUP_ERRORS):
                    raise client.unusable(error)

            by_priority = any(pool.rank.vllm.scheduling_policy == "priority" for pool in scenario.spec.pools)
            driver = Driver(
                scenario,
                client,
                model,
                timeout_s=self._timeout_s,
                extra_body=_priority if by_priority else None,
                on_end=give_up_if_unusable,
            )
            await driver.run()
        events, observes = client_events(driver, reuse_at=_cache_place(scenario))
        _warn(list(driver.sent.values()))
        header = make_header(scenario, self._name, "real", observes, version)
        _describe_server(header, scenario, self._endpoint, client.card)
        return EventLog(header | driver.lateness.header(), events)


def _priority(request: Request) -> dict[str, int]:
    """vLLM serves the lowest value first."""
    return {"priority": -request.priority}


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _in_thread(work: Coroutine[None, None, EventLog]) -> EventLog:
    """Run in a thread, for a caller such as a notebook, whose own event loop is running."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    task = loop.create_task(work)
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # Ctrl-C reaches only the caller.
            thread.submit(runner.close)


def _describe_server(header: Header, scenario: Scenario, endpoint: Endpoint, card: Mapping[str, Any]) -> None:
    """Keep in the header only what the spec states, and not its defaults: it did not set this server up."""
    limit = card.get("max_model_len")
    for pool in scenario.spec.pools:
        settings = header["pools"][pool.name]
        if pool.rank.block_size is None:
            del settings["block_size"]
        blocks, length = unstated_limits(pool)
        if pool.rank.num_gpu_blocks == blocks:
            del settings["num_blocks"]
        if settings["max_model_len"] in (None, length) and type(limit) is int and limit > 0:
            settings["max_model_len"] = limit
        # An admission is dated at the send, which says nothing of how many ran at once.
        del settings["max_num_seqs"]
    # With a seed, or with one id to make prompts of, an earlier run may have left any prompt in the cache.
    cold = endpoint.seed is None and len(endpoint.tokens) > 1
    server = {"chance_tokens": ceil(log(_ODDS_AGAINST_CHANCE, len(endpoint.tokens))) if cold else None}
    if reserved := _RESERVED_TOKENS.get(str(card.get("owned_by"))):
        server["reserved_tokens"] = reserved
    header["specified"]["server"] = server


def _cache_place(scenario: Scenario) -> dict[str, object]:
    """Say whose hits `cached_tokens` counts. With no pool named, they are held to bounds, not to the replay's."""
    spec = scenario.spec
    # The server picks its own output, so a later prompt cannot repeat it.
    repeats_output = any(r.output_token_ids or (r.follows and r.follows.extends_prompt) for r in scenario.requests)
    if repeats_output or isinstance(spec.topology, Disaggregated):
        return {}
    pool = spec.pools[0]
    alone = pool.workers.initial_workers == pool.role.dp_size == 1 and spec.adapters.scaling.provider == "none"
    return {"pool": pool.name} | ({"worker": 0} if alone else {})


def _warn(flights: list[InFlightRequest]) -> None:
    if unserved := [flight for flight in flights if flight.error]:
        first = unserved[0]
        _log.warning(
            "The server did not serve %d of %d requests. The first was %s: %s",
            *(len(unserved), len(flights), first.request.id, first.reason),
        )
