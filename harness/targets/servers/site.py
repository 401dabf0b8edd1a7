"""Where a run's servers are, and what may be done to them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Protocol

from harness.errors import TargetError
from harness.targets.http.client import Client, StreamError
from harness.targets.http.endpoint import Endpoint
from harness.targets.servers.engine import Server
from harness.targets.servers.sglang import SglangServer
from harness.targets.servers.vllm import VllmServer

ENGINES: dict[str, type[Server]] = {"vllm": VllmServer, "sglang": SglangServer}
"""By engine type, which is also the `owned_by` of its models."""

Pools = dict[str, list[Server]]
ON_WORKER = ["pool", "worker"]


def workers_of(pools: Pools) -> Iterator[tuple[str, int, Server]]:
    return ((pool, n, server) for pool, servers in pools.items() for n, server in enumerate(servers))


class Processes(Protocol):
    """The servers that we started."""

    def signal(self, endpoint: Endpoint, number: int) -> None:
        """Send a signal to every process of a server."""

    async def replace(self, endpoint: Endpoint) -> Endpoint:
        """Kill a server, and start an empty one with its settings."""

    def last_words(self, endpoint: Endpoint) -> str | None:
        """Return the last error that a server logged, if any."""

    def adjust(self, server: Server) -> None:
        """Add what a server does not say of itself."""


@dataclass(frozen=True, slots=True)
class Site:
    pools: Mapping[str, Sequence[Endpoint]]
    reference: Endpoint | None
    disposable: bool
    processes: Processes | None = None


async def recognize(client: Client, timeout_s: float) -> Server | None:
    """Have a server describe itself, if it is of an engine that we know."""
    model = await client.model(timeout_s)
    if not (isinstance(owner := client.card.get("owned_by"), str) and owner in ENGINES):
        return None
    server = ENGINES[owner](client, model)
    try:
        await server.describe()
    except StreamError as error:
        raise client.unusable(error) from None
    return server


async def connect(endpoint: Endpoint, stack: AsyncExitStack, timeout_s: float) -> Server:
    """The connection lasts as long as the stack."""
    client = await stack.enter_async_context(Client(endpoint))
    if server := await recognize(client, timeout_s):
        return server
    raise TargetError(why_unknown(client))


def why_unknown(client: Client) -> str:
    if not client.card:
        return f"{client.endpoint.base}/models does not list {client.model_name}"
    return f"{client.endpoint.base} is neither vLLM nor SGLang, by the owned_by of its model"
