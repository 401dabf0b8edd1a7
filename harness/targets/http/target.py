"""The target that a URL names."""

import asyncio
import logging
from collections.abc import Collection, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import cached_property
from typing import Any, TypeVar

from harness.errors import InputError, UnsupportedError
from harness.events.log import EventLog, Header
from harness.replayer.header import make_header
from harness.spec.capabilities import Capabilities, Limits, declare
from harness.spec.features import FEATURES
from harness.spec.flags import Overlay
from harness.spec.replay import Disaggregated, PoolName
from harness.spec.sizing import unstated_limits
from harness.targets.base import Target, TargetOptions
from harness.targets.http.client import SETUP_ERRORS, Client, UnreachableError
from harness.targets.http.driver import DEFAULT_TIMEOUT_S, Driver, InFlightRequest
from harness.targets.http.endpoint import Endpoint, parse_endpoint
from harness.targets.http.observers import client_events
from harness.targets.http.prompt_tokens import chance_tokens
from harness.targets.servers import described
from harness.targets.servers.engine import Server
from harness.targets.servers.refusals import HARMLESS, RISKY, require_injectable, require_sendable
from harness.targets.servers.run import Run, can_pause
from harness.targets.servers.site import Site, connect, recognize, why_unknown
from harness.targets.table import NOT_IN_SERVERS
from harness.util.target_names import target_label
from harness.workload.request import Request, Scenario

_VERSION_TIMEOUT_S = 2.0
_CACHING = "enable_prefix_caching"

_Result = TypeVar("_Result")
_log = logging.getLogger("harness")


class HttpTarget:
    """vLLM and SGLang describe themselves, and are watched. Of any other server, only the replies are seen."""

    def __init__(self, url: str, options: TargetOptions | None = None) -> None:
        endpoint = self._endpoint = parse_endpoint(url)
        self._name, self._timeout_s = target_label(url), (options or TargetOptions()).timeout_s
        pools = {"prefill": [endpoint.prefill], "decode": [endpoint]} if endpoint.prefill else {"agg": [endpoint]}
        self._site = Site(pools, endpoint.reference, endpoint.disposable)

    @cached_property
    def servers(self) -> dict[PoolName, Server]:
        """What each server said of itself when first asked. It is empty if the engine is unknown."""

        async def ask() -> dict[PoolName, Server]:
            async with AsyncExitStack() as stack:
                return await self._recognize(await stack.enter_async_context(Client(self._endpoint)), stack)

        return run_async(ask())

    def describe(self, needs: Collection[str], overlay: Overlay) -> None:
        if self.servers:
            described.fill(overlay, self.servers, needs)

    def capabilities(self) -> Capabilities | None:
        if not _is_watchable(self.servers):
            return None
        first, last = next(iter(self.servers.values())), next(reversed(self.servers.values()))
        # Cases with a context limit expect the output to be cut, and a server may refuse the request instead.
        lacking = [*NOT_IN_SERVERS, "several workers", "context limit"]
        lacking += ["prefix caching"] * (not first.settings.get(_CACHING, True))
        shown = {key: [s.settings[key] for s in (first, last) if key in s.settings] for key in Limits.model_fields}
        declared = {
            "system": first.title,
            "system_version": last.version,
            "clock": "real",
            "rules": described.rules_of(last),
            "engine_types": [last.engine_type],
            "topologies": ["disaggregated" if self._endpoint.prefill else "aggregated"],
            "features": [feature for feature in FEATURES if feature not in lacking],
            "faults": [*HARMLESS, *RISKY * self._endpoint.disposable],
            "limits": {key: min(values) for key, values in shown.items() if values},
            "may_refuse": True,
        }
        return declare(declared, self._endpoint.base)

    def as_served(self, scenario: Scenario) -> Scenario:
        is_theirs = _is_watchable(self.servers) and [pool.name for pool in scenario.spec.pools] == list(self.servers)
        return described.as_served(scenario, self.servers) if is_theirs else scenario

    def in_lockstep(self, scenario: Scenario) -> Target | None:
        return self if "agg" in self.servers and can_pause(self._site, self.servers["agg"], scenario) else None

    def run(self, scenario: Scenario) -> EventLog:
        require_sendable(scenario)
        return run_async(self._run(scenario))

    async def _recognize(self, client: Client, stack: AsyncExitStack) -> dict[PoolName, Server]:
        timeout_s, prefill = self._timeout_s or DEFAULT_TIMEOUT_S, self._endpoint.prefill
        if not (server := await recognize(client, timeout_s)):
            if prefill or self._endpoint.reference:
                raise InputError(f"#prefill and #reference are for vLLM and SGLang: {why_unknown(client)}")
            return {}
        servers: dict[PoolName, Server] = {"agg": server}
        if prefill:
            servers = {"prefill": await connect(prefill, stack, timeout_s), "decode": server}
        for pool, one in servers.items():
            if one.engine_type != server.engine_type:
                raise InputError(f"{one.client.endpoint.base} is {one.title}, and cannot hand off to {server.title}")
            if one.role not in (None, pool) and (prefill or not one.decodes_alone):
                role = "an aggregated" if one.role == "agg" else f"a {one.role}"
                raise InputError(
                    f"{one.client.endpoint.base} is {role} server. A pair is DECODE_URL#prefill=PREFILL_URL"
                )
        return servers

    async def _run(self, scenario: Scenario) -> EventLog:
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(Client(self._endpoint))
            servers = await self._recognize(client, stack)
            if not (_is_watchable(servers) and described.is_about(scenario.spec, servers)):
                return await self._ask_only(scenario, client, servers.get("agg"))
            if [(pool.name, pool.workers.initial_workers) for pool in scenario.spec.pools] != [(p, 1) for p in servers]:
                raise UnsupportedError("a pair of URLs is one prefill and one decode worker, and the spec has others")
            for pool in scenario.spec.pools:
                for key, message in described.contradictions(pool, servers[pool.name], is_loaded=True):
                    raise UnsupportedError(f"`{key}` {message}")
            engine = type(next(iter(servers.values())))
            require_injectable(scenario, engine, disposable=self._endpoint.disposable, ours=False)
            pools = {str(pool): [server] for pool, server in servers.items()}
            run = Run(scenario, self._site, pools, stack, (self._timeout_s, DEFAULT_TIMEOUT_S))
            log = await run.log(self._name)
        _warn(run.flights)
        return log

    async def _ask_only(self, scenario: Scenario, client: Client, server: Server | None) -> EventLog:
        if scenario.spec.faults:
            raise UnsupportedError(
                "a URL target can inject faults only as the proxy of one vLLM or SGLang, or of a pair"
            )
        version = await client.version(_VERSION_TIMEOUT_S)
        served = False

        def give_up_if_unusable(flight: InFlightRequest) -> None:
            nonlocal served
            error = flight.error
            served = served or error is None
            # A server that goes away after it has served has crashed, which is a finding.
            if error and not served and (isinstance(error, UnreachableError) or error.status in SETUP_ERRORS):
                raise client.unusable(error)

        by_priority = any(pool.rank.vllm.scheduling_policy == "priority" for pool in scenario.spec.pools)
        driver = Driver(
            scenario,
            client,
            client.model_name,
            timeout_s=self._timeout_s,
            extra_body=_priority if by_priority else None,
            on_end=give_up_if_unusable,
        )
        await driver.run()
        events, observes = client_events(driver, reuse_at=_cache_place(scenario))
        _warn(list(driver.sent.values()))
        header = make_header(scenario, self._name, "real", observes, version)
        _describe_server(header, scenario, self._endpoint, client.card, server)
        return EventLog(header | driver.lateness.header(), events)


def _is_watchable(servers: Mapping[PoolName, Server]) -> bool:
    return len(servers) > 1 or any("block_size" in server.settings for server in servers.values())


def run_async(work: Coroutine[None, None, _Result]) -> _Result:
    return _in_thread(work) if _in_event_loop() else asyncio.run(work)


def _priority(request: Request) -> dict[str, int]:
    """vLLM serves the lowest value first."""
    return {"priority": -request.priority}


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _in_thread(work: Coroutine[None, None, _Result]) -> _Result:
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


def _describe_server(
    header: Header, scenario: Scenario, endpoint: Endpoint, card: Mapping[str, Any], known: Server | None
) -> None:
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
    server: dict[str, Any] = {"chance_tokens": chance_tokens(endpoint.tokens) if cold else None}
    if known and known.reserved_tokens:
        server["reserved_tokens"] = known.reserved_tokens
    if known and not _is_watchable({"agg": known}):
        server["unseen"] = [f"its cache and its load: {known.flags['cache']}"]
    if endpoint.reference:
        unused = "wrong tokens: #reference is used only for one server that shows its cache, or for a pair"
        server["unseen"] = [*server.get("unseen", ()), unused]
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
