"""A completions server on loopback. A script turns each request into the steps of its answer."""

import asyncio
import json
from threading import Thread

from aiohttp import web

DONE = b"data: [DONE]\n\n"
HANG, RESET = object(), object()


def text(words=" w", finish=None, **fields):
    return {"id": "cmpl-1", "choices": [{"text": words, "finish_reason": finish}], **fields}


def usage(tokens, cached=None, **fields):
    details = {"prompt_tokens_details": None if cached is None else {"cached_tokens": cached}}
    return {"choices": [], "usage": {"completion_tokens": tokens, **details, **fields}}


def honest(body, cached):
    return [*[text()] * body["max_tokens"], text("", "length"), usage(body["max_tokens"], cached), DONE]


def shared_length(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class Server:
    """It caches every prompt in blocks of 4. A script gives a whole response, or chunks, bytes and coroutines."""

    def __init__(self, script=honest, *, models=("tiny",), key=None, pages=None, tls=None):
        self.bodies, self.requests = [], []
        self._script, self._key = script, key
        listing = {"/v1/models": {"data": [{"id": name} for name in models]}} if models else {}
        self._pages = listing | (pages or {})
        self._loop = asyncio.new_event_loop()
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=512, ssl_context=tls).start())
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _answer(self, request):
        authorization = request.headers.get("Authorization")
        self.requests.append((request.path_qs, authorization))
        if self._key and authorization != self._key:
            return web.json_response({"error": {"message": f"bad key {authorization}"}}, status=401)
        if request.path in self._pages:
            page = self._pages[request.path]
            return web.json_response(page) if isinstance(page, dict) else page
        if request.path != "/v1/completions":
            return web.Response(status=404)
        body = await request.json()
        shared = max((shared_length(body["prompt"], old["prompt"]) for old in self.bodies), default=0)
        self.bodies.append(body)
        steps = self._script(body, min(shared, len(body["prompt"]) - 1) // 4 * 4)
        if isinstance(steps, web.Response):
            return steps
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            if step is HANG:
                await asyncio.Event().wait()
            elif step is RESET:
                request.transport.close()
            elif asyncio.iscoroutine(step):
                await step
            else:
                await response.write(step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode())
        return response
