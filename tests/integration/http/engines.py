"""Servers on loopback that answer as vLLM and SGLang do, with an endless cache and tokens that depend on the prompt."""

import asyncio
import json
from itertools import count
from time import time as clock
from zlib import crc32

import msgspec
import zmq
from aiohttp import web

from tests.integration.http.server import DONE, Server

BLOCK, BLOCKS = 4, 64


def generate(prompt, wanted, bias=None, margin=5.0):
    """Each step's favourite token leads the next one by `margin`, and all others by far."""
    tokens = []
    for _ in range(wanted):
        best = crc32(repr([*prompt, *tokens]).encode()) % 200
        logits = dict.fromkeys(map(int, bias or ()), 0.0) | {best: 20.0, best + 1: 20.0 - margin}
        tokens.append(max(logits, key=lambda token: logits[token] + (bias or {}).get(str(token), 0)))
    return tokens


class Engine(Server):
    """`garble` changes the tokens of a request that was handed off."""

    owner = None

    def __init__(self, *, key=None, role=None, hidden=(), kv_events=False, garble=None, margin=5.0, leaks=0):
        self.role, self.hidden, self.garble, self.margin, self.leaks = role, hidden, garble, margin, leaks
        self.methods, self.cache, self.held, self.prompt_tokens, self.strangers = [], set(), 0, 0, 0
        self.hit_tokens = self.running = self.fetched_tokens = 0
        self.statuses, self.labels, self.info = {}, {}, {}
        """By path, the status to answer with; and what to add to vLLM's cache labels and SGLang's settings."""
        self._context, self._numbers = zmq.Context(), count()
        self._socket = self._context.socket(zmq.PUB)
        self.kv_port = self._socket.bind_to_random_port("tcp://127.0.0.1") if kv_events else None
        super().__init__(key=key, models=())

    def close(self):
        super().close()
        self._context.destroy(linger=0)

    async def _answer(self, request):
        self.requests.append((request.path_qs, request.headers.get("Authorization")))
        self.methods.append((request.method, request.path))
        if self._key and request.headers.get("Authorization") != self._key:
            return web.Response(status=401)
        if request.path in self.statuses:
            return web.Response(status=self.statuses[request.path])
        if request.path == "/v1/completions":
            return await self._complete(request, await request.json())
        self.prompt_tokens += self.strangers
        models = {"/v1/models": {"data": [{"id": "tiny", "owned_by": self.owner, "max_model_len": 256}]}}
        page = None if request.path in self.hidden else (models | self.pages()).get(request.path)
        if page is None:
            return web.Response(status=404)
        return web.Response(text=page) if isinstance(page, str) else web.json_response(page)

    async def _complete(self, request, body):
        self.bodies.append(body)
        prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
        self.prompt_tokens += sum(map(len, prompts))
        chunks, handed_off = [], self.is_handed_off(body)
        for index, prompt in enumerate(prompts):
            tokens = generate(prompt, body["max_tokens"], body.get("logit_bias"), self.margin)
            tokens = self.garble(prompt, tokens) if self.garble and handed_off else tokens
            details = {"cached_tokens": self._look_up(body, prompt, tokens)}
            self.hit_tokens += details["cached_tokens"]
            details = None if "cached_tokens" in self.hidden else details
            usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens), "prompt_tokens_details": details}
            chunks += [{"choices": [{"index": index, "text": " w", "token_ids": [token]}]} for token in tokens]
            chunks[-1]["choices"][0]["finish_reason"] = "length"
        if not body.get("stream"):
            return web.json_response({"choices": [{"token_ids": tokens}], "usage": usage, "kv_transfer_params": {}})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        try:
            for chunk in [*chunks, {"choices": [], "usage": usage}]:
                await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
                if body.get("session_id", "").endswith("-0"):  # The first request leaves time for a cancel.
                    await asyncio.sleep(0.004)
        except BaseException:
            self.held += self.leaks
            raise
        await response.write(DONE)
        return response

    def _look_up(self, body, prompt, output):
        tokens = [*prompt, *output[:-1]]
        ends = range(BLOCK, len(tokens) + 1, BLOCK)
        blocks = [crc32(repr((body.get("cache_salt"), tokens[:end])).encode()) for end in ends]
        hits = next((n for n, block in enumerate(blocks) if block not in self.cache), len(blocks))
        self.cache.update(blocks)
        stored = {"type": "BlockStored", "block_hashes": blocks[hits:], "token_ids": tokens[hits * BLOCK :]}
        stored |= {"parent_block_hash": blocks[hits - 1] if hits else None, "session_id": body.get("session_id")}
        if blocks[hits:]:
            self.publish(stored)
        return min(hits, (len(prompt) - 1) // BLOCK) * BLOCK

    def publish(self, *changes):
        batch = msgspec.msgpack.encode([clock() + 3600, changes, 0])  # Its clock is not ours.
        self._socket.send_multipart([b"", next(self._numbers).to_bytes(8), batch])


class Vllm(Engine):
    owner = "vllm"

    def is_handed_off(self, body):
        return "kv_transfer_params" in body and body.get("stream")

    def pages(self):
        cache = f'block_size="{BLOCK}",num_gpu_blocks="{BLOCKS + 1}",enable_prefix_caching="True"'
        cache += "".join(f',{name}="{value}"' for name, value in self.labels.items())
        metrics = {
            f"cache_config_info{{{cache}}}": 1,
            "num_requests_running": self.running,
            "num_requests_waiting": 0,
            "kv_cache_usage_perc": self.held / BLOCKS,
            "prompt_tokens_total": self.prompt_tokens,
            "num_preemptions_total": 0,
            "prefix_cache_hits_total": self.hit_tokens,
            "external_prefix_cache_hits_total": self.fetched_tokens,
        }
        scheduler = {"max_num_seqs": 7, "max_num_batched_tokens": 99, "enable_chunked_prefill": True}
        config = {"scheduler_config": scheduler | {"async_scheduling": False, "policy": "fcfs"}}
        config["model_config"] = {"dtype": "torch.bfloat16"}
        config["kv_transfer_config"] = self.role and {"kv_connector_extra_config": {"kv_lease_duration": 6}}
        # It names another host, which must not be dialled.
        source = {"publisher": "zmq", "endpoint": f"tcp://elsewhere.invalid:{self.kv_port}"}
        return {
            "/version": {"version": "0.36.0"},
            "/metrics": "".join(f"vllm:{name} {value}\n" for name, value in metrics.items()),
            "/kv_event_sources": {"0": source} if self.kv_port else {},
            "/server_info": {"vllm_config": config},
            **{path: {} for path in ("/pause", "/resume", "/is_paused")},
        }


class Sglang(Engine):
    owner = "sglang"

    def is_handed_off(self, body):
        return self.role == "decode"

    def pages(self):
        info = {"version": "1.0.1", "page_size": BLOCK, "max_total_num_tokens": BLOCK * BLOCKS}
        info |= {"disable_radix_cache": self.role == "decode", "disable_overlap_schedule": False}
        info |= {"schedule_policy": "fcfs", "schedule_conservativeness": 1.0, "num_reserved_decode_tokens": 4}
        info |= self.info
        load = {"num_running_reqs": self.running, "num_waiting_reqs": 0, "num_used_tokens": self.held * BLOCK}
        load |= {"max_running_requests": 32, "total_received_tokens": self.prompt_tokens}
        return {
            "/server_info": info | {"disaggregation_mode": self.role or "null", "disaggregation_bootstrap_port": 77},
            "/v1/loads": {"loads": [load]},
        }
