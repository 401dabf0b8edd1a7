"""The faults that send a request again, once the workload is over and its blocks have gone to others."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import aclosing

from harness.events.log import Event
from harness.spec.faults import PROXY_STEPS, Fault, MessageFault, Misuse
from harness.targets.http.client import StreamError
from harness.targets.http.driver import REFUSALS
from harness.targets.http.observers import Observes
from harness.targets.http.reply import Reply, ReplyError
from harness.targets.servers.engine import Body, Stream
from harness.targets.servers.proxy import Proxy, Trip, prompts_of
from harness.targets.servers.reference import Sample

_POOL_OF = {message: pool for pool, message in PROXY_STEPS.items()}


def is_resend(fault: Fault) -> bool:
    return isinstance(fault, Misuse) or fault.kind == "duplicate"


class Resends:
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self._faults = list(filter(is_resend, proxy.driver.scenario.spec.faults))
        self._events: list[Event] = []
        self.samples: list[Sample] = []

    async def send(self, timeout_s: float) -> None:
        driver = self._proxy.driver
        for fault in self._faults:
            trip = self._proxy.trips.get(fault.request)
            if driver.stall or not (trip and (plan := self._plan(fault, trip))):
                continue
            self._proxy.plan.fire(fault)
            try:
                async with asyncio.timeout(timeout_s):
                    await self._hear(fault, *plan)
            except TimeoutError:
                driver.stall = driver.now(), f"request {fault.request}, sent again, got no answer in {timeout_s:g} s"

    def observes(self) -> Observes:
        return {"resent": ["status", "output_length", "reason"]} if self._faults else {}

    def events(self) -> Iterator[Event]:
        return iter(self._events)

    def _plan(self, fault: Fault, trip: Trip) -> tuple[Body, Stream] | None:
        """Return the request and its answer, or None if the step to repeat was never sent."""
        body, again = trip.bodies["request"], Trip(self._proxy, None)
        again.servers |= {pool: self._proxy.pools[pool][worker] for pool, worker in trip.workers.items()}
        if isinstance(fault, MessageFault):
            if fault.message == "request":
                return body, again.stream(body)
            if (sent := trip.bodies.get(pool := _POOL_OF[fault.message])) is None:
                return None
            return sent, again.decode(sent) if pool == "decode" else _nothing_but(again, sent)
        server = next(reversed(self._proxy.pools.values()))[0]
        body = {key: body[key] for key in body.keys() - server.named("").keys()} | {"cache_salt": secrets.token_hex(16)}
        if fault.kind == "forge":
            return body, again.decode(server.forged(body))
        tokens, prompt = server.client.endpoint.tokens, body["prompt"]
        body["prompt"] = [prompt, [secrets.choice(tokens) for _ in prompt]]
        return body, again.stream(body)

    async def _hear(self, fault: Fault, body: Body, chunks: Stream) -> None:
        prompts, end = prompts_of(body), {"status": "completed"}
        replies = [Reply() for _ in prompts]
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    choices = (chunk or {}).get("choices") or []
                    for choice in choices if isinstance(choices, list) else [choices]:
                        index = choice.get("index", 0) if isinstance(choice, dict) else None
                        if not (type(index) is int and 0 <= index < len(prompts)):
                            raise ReplyError("a chunk holds another choice than those that were asked for")
                        replies[index].take({"choices": [choice | {"index": 0}]}, 0.0, prompts[index])
            for reply in replies if any(reply.pieces for reply in replies) else ():
                if reply.finish_reason != "length":
                    raise ReplyError(f"an answer ended with finish_reason {reply.finish_reason}")
        except (StreamError, ReplyError) as error:
            refused = isinstance(error, StreamError) and error.status in REFUSALS
            quoted = next(reversed(self._proxy.pools.values()))[0].client.endpoint.quoted
            end = {"status": "rejected" if refused else "failed", "reason": quoted(str(error))}
        at = {"t_ms": self._proxy.driver.now(), "kind": "resent", "request": fault.request}
        self._events.append(at | {"output_length": sum(len(reply.token_ids) for reply in replies)} | end)
        for number, (prompt, reply) in enumerate(zip(prompts, replies, strict=True), 1):
            what = f"prompt {number} of the bundle" if fault.kind == "bundle" else f"the answer to the {fault.kind}"
            if reply.token_ids:
                self.samples.append(Sample(fault.request, what, prompt, body.get("logit_bias", {}), reply.token_ids))


async def _nothing_but(trip: Trip, body: Body) -> Stream:
    """A source's reply is for the proxy, and no client gets its tokens."""
    await trip.prefill(body)
    yield None
