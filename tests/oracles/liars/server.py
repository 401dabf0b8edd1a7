"""An honest completions server that speaks as vLLM does. A lie bends a value that passes through `Server.tell`."""

import asyncio
import contextlib
import json
import threading
from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from aiohttp import web

MODEL = "toy"


@dataclass(frozen=True)
class Habits:
    """Ways in which sound servers differ."""

    tokens_per_chunk: int = 1
    token_ids: str = "listed"  # or "ignored", or "refused"
    omits_zero: bool = False
    caches_at: str = "prefill"  # or "admission", or "end"


@dataclass(eq=False)
class Job:
    prompt: list
    asked: int
    earlier: list  # the jobs that came before it
    everyone: list  # and those that come later too
    left: int = 0
    reused: int = 0
    sent: int = 0
    done: bool = False
    tokens: asyncio.Queue = field(default_factory=asyncio.Queue)

    def shares(self, jobs):
        """The longest prefix that the prompt has in common with another of `jobs`."""
        matches = (map(eq, self.prompt, job.prompt) for job in jobs if job is not self)
        return max((sum(takewhile(bool, match)) for match in matches), default=0)

    @property
    def neighbours(self):
        return [job for job in self.everyone if job is not self and not job.done]


class Worker:
    """Continuous batching over a block-wise prefix cache, which evicts what was used longest ago."""

    def __init__(self, server):
        self.server, self.rank = server, server.rank
        self.block = self.rank["block_size"]
        self.waiting, self.running, self.cache = deque(), [], {}
        self.task = None

    def submit(self, job):
        self.waiting.append(job)
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self.run())

    def blocks(self, tokens):
        return [tuple(tokens[:end]) for end in range(self.block, len(tokens) + 1, self.block)]

    def free_blocks(self, jobs):
        return self.rank["num_gpu_blocks"] - sum(-(-(len(job.prompt) + job.asked) // self.block) for job in jobs)

    def store(self, job, moment):
        if moment == self.server.habits.caches_at and self.rank.get("enable_prefix_caching", True):
            for block in reversed(self.blocks(job.prompt)):
                self.cache.pop(block, None)
                self.cache[block] = None

    def admit(self):
        admitted = []
        while (
            self.waiting
            and len(self.running) < self.rank.get("max_num_seqs", 256)
            and self.free_blocks([*self.running, self.waiting[0]]) >= 0
        ):
            job = self.waiting.popleft()
            # The last token is always computed, for its logits.
            job.reused = self.block * sum(block in self.cache for block in self.blocks(job.prompt[:-1]))
            self.running.append(job)
            admitted.append(job)
            held = {block for other in self.running for block in self.blocks(other.prompt)}
            idle = [block for block in self.cache if block not in held]
            for block in idle[: max(0, len(idle) - self.free_blocks(self.running))]:
                del self.cache[block]
            self.store(job, "admission")
        return admitted

    async def run(self):
        timing = self.rank["timing_model"]
        while self.waiting or self.running:
            admitted = self.admit()
            pass_ms = timing["decode_ms"] + (timing["prefill_ms"] if admitted else 0)
            await asyncio.sleep(self.server.tell("pass_ms", pass_ms, self.running[0]) / 1000)
            for job in admitted:
                self.store(job, "prefill")
            for job in list(self.running):
                job.left -= 1
                if not job.left:
                    self.store(job, "end")
                    self.running.remove(job)
                job.tokens.put_nowait(1000 + (sum(job.prompt) + job.asked - job.left) % 24)


class Server:
    def __init__(self, spec, habits, bends):
        self.rank, self.habits, self.bends = spec["engine"]["rank"], habits, bends
        topology = spec["topology"]
        self.handoff_ms = topology.get("handoff_latency_ms")
        self.pools = {
            name: [Worker(self) for _ in range(topology[name]["initial_workers"])]
            for name in ("workers", "prefill", "decode")
            if name in topology
        }
        self.jobs = []
        self.lied = self.overlapped = False

    def tell(self, point, truth, job):
        told = self.bends[point](truth, job) if point in self.bends else truth
        self.lied |= told != truth
        return told

    async def start(self, job):
        """Hands the job to the next workers in turn, and returns the job that computes its prompt."""
        pool = {name: workers[len(job.earlier) % len(workers)] for name, workers in self.pools.items()}
        if "workers" in pool:
            pool["workers"].submit(job)
            return job
        prefill = Job(job.prompt, 1, job.earlier, job.everyone, left=1)
        pool["prefill"].submit(prefill)
        await prefill.tokens.get()
        await asyncio.sleep(self.handoff_ms / 1000)
        pool["decode"].submit(job)
        return prefill

    def refusal(self, body):
        if body.get("return_token_ids") and self.habits.token_ids == "refused":
            return 400, "Extra inputs are not permitted: return_token_ids"
        if len(body["prompt"]) >= (limit := self.rank.get("max_model_len", 4096)):
            return 400, f"This model's maximum context length is {limit} tokens."
        return None

    async def complete(self, request):
        body = await request.json()
        job = Job(body["prompt"], body["max_tokens"], list(self.jobs), self.jobs)
        if refusal := self.tell("refusal", self.refusal(body), job):
            status, message = refusal
            error = {"message": message, "type": "BadRequestError", "param": None, "code": status}
            return web.json_response({"error": error}, status=status)
        self.overlapped |= bool(job.neighbours)
        self.jobs.append(job)
        job.left = self.tell("length", job.asked, job)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        envelope = {"id": f"cmpl-{len(job.earlier)}", "object": "text_completion", "created": 1, "model": MODEL}
        # A client may hang up on a lie.
        with contextlib.suppress(ConnectionError):
            async for record in self.records(job, body):
                data = record if isinstance(record, str) else json.dumps(envelope | record)
                await response.write(f"data: {data}\n\n".encode())
        job.done = True
        return response

    async def records(self, job, body):
        length = job.left
        prefill = await self.start(job)
        per_chunk = self.tell("tokens_per_chunk", self.habits.tokens_per_chunk, job)
        while job.sent < length:
            # The first token does not wait for others, unless a lie holds it back.
            count = per_chunk if job.sent or per_chunk >= job.asked else 1
            tokens = [await job.tokens.get() for _ in range(min(count, length - job.sent))]
            reason = self.tell("finish_reason", "length", job) if job.sent + len(tokens) == length else None
            for ids in self.tell("chunks", [tokens], job):
                choice = {"index": 0, "text": "".join(f" w{n}" for n in ids), "logprobs": None, "finish_reason": reason}
                if body.get("return_token_ids") and self.habits.token_ids == "listed":
                    echo = None if job.sent else self.tell("prompt_token_ids", job.prompt, job)
                    choice |= {"prompt_token_ids": echo, "token_ids": ids}
                yield {"choices": [choice], "usage": None}
            job.sent += len(tokens)
        job.reused = prefill.reused
        ending = ["[DONE]"]
        if body.get("stream_options", {}).get("include_usage"):
            ending.insert(0, {"choices": [], "usage": self.usage(job)})
        for record in self.tell("ending", ending, job):
            yield record

    def usage(self, job):
        prompt = self.tell("prompt_tokens", len(job.prompt), job)
        output = self.tell("completion_tokens", job.sent, job)
        cached = self.tell("cached_tokens", job.reused, job)
        usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        if cached is None or (cached == 0 and self.habits.omits_zero):
            return usage
        return usage | {"prompt_tokens_details": {"cached_tokens": cached}}

    async def models(self, _):
        model = {"id": MODEL, "object": "model", "max_model_len": self.rank.get("max_model_len", 4096)}
        return web.json_response({"object": "list", "data": [model]})


@contextlib.contextmanager
def serving(spec, habits, bends):
    """Yields the server that `spec` describes, and its URL."""
    server = Server(spec, habits, bends)
    app = web.Application()
    app.add_routes([web.post("/v1/completions", server.complete), web.get("/v1/models", server.models)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as events:
        loop = events.get_loop()
        events.run(runner.setup())
        events.run(web.TCPSite(runner, "127.0.0.1", 0).start())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield server, f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            events.run(runner.cleanup())
