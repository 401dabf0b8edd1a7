"""Holding a server's tokens to those of an aggregated reference.

Sums come out a little differently in another batch or on another worker, which can decide a near tie. So a token that
differs is wrong only if the reference repeats itself, and would not choose that token even with a small bias for it.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from harness.events.log import Event
from harness.targets.http.client import StreamError
from harness.targets.http.observers import Observes
from harness.targets.servers.engine import Server
from harness.util.formatting import counted

MOST_SAMPLES = 64
_MOST_TOKENS, _MOST_TIES = 256, 8
_FLOAT32_TIE, _TIE, _FORCE = 0.002, 0.5, 100.0
"""In logits. In 16 bits they have about three digits."""


class Sample(NamedTuple):
    request: str
    what: str
    """Which of the request's answers this is, in words."""
    prompt: Sequence[int]
    bias: Mapping[str, float]
    tokens: Sequence[int]


class _Choice(msgspec.Struct):
    token_ids: list[int]


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


class _CannotTell(Exception):
    pass


class Reference:
    def __init__(self, server: Server, now: Callable[[], float], timeout_s: float, *, is_float32: bool) -> None:
        self._server, self._now, self._timeout_s = server, now, timeout_s
        self._tie = _FLOAT32_TIE if is_float32 and server.is_float32 else _TIE
        self._wrong: list[Event] = []
        self._judged = 0
        self.unseen: str | None = None

    async def judge(self, samples: Sequence[Sample]) -> None:
        doubts = []
        for sample in samples:
            try:
                await self._judge(sample._replace(tokens=sample.tokens[:_MOST_TOKENS]))
                self._judged += 1
            except _CannotTell as doubt:
                doubts.append(str(doubt))
            except TimeoutError:
                doubts += [f"gave no answer in {self._timeout_s:g} s"] * (len(samples) - self._judged - len(doubts))
                break
        if doubts:
            self.unseen = f"wrong tokens in {counted(len(doubts), 'answer')}: the reference {doubts[0]}"

    def observes(self) -> Observes:
        return {"wrong_token": ["index", "reason"]} if self._judged else {}

    def events(self) -> Iterator[Event]:
        return iter(self._wrong)

    async def _judge(self, sample: Sample) -> None:
        at, given = 0, list(sample.tokens)
        for _ in range(_MOST_TIES):
            expected = await self._ask(sample, at, len(given) - at) if at < len(given) else []
            if expected == given[at:]:
                return
            if len(expected) != len(given) - at:
                raise _CannotTell("stops early")
            same = next(n for n, token in enumerate(expected) if token != given[at + n])
            if await self._ask(sample, at, same + 1) != expected[: same + 1]:
                raise _CannotTell("does not repeat itself")
            at += same
            token = str(given[at])
            favoured = {**sample.bias, token: sample.bias.get(token, 0.0) + self._tie}
            if await self._ask(sample._replace(bias=favoured), at, 1) != [given[at]]:
                if await self._ask(sample._replace(bias={token: _FORCE}), at, 1) == [expected[same]]:
                    raise _CannotTell("ignores logit_bias, without which a wrong token looks like a near tie")
                reason = f"{sample.what} has {given[at]} where the reference has {expected[same]}"
                wrong = {"t_ms": self._now(), "kind": "wrong_token", "request": sample.request}
                self._wrong.append(wrong | {"index": at, "reason": reason})
                return
            at += 1

    async def _ask(self, sample: Sample, known: int, wanted: int) -> list[int]:
        """The salt keeps it from any cache, which may be the thing that is wrong."""
        body = {
            "model": self._server.model,
            "prompt": [*sample.prompt, *sample.tokens[:known]],
            "max_tokens": wanted,
            "ignore_eos": True,
            "temperature": 0,
            "return_token_ids": True,
            "cache_salt": secrets.token_hex(16),
        } | ({"logit_bias": sample.bias} if sample.bias else {})
        try:
            async with asyncio.timeout(self._timeout_s):
                return msgspec.convert(await self._server.client.complete(body), _Completion).choices[0].token_ids
        except StreamError as error:
            raise _CannotTell(f"fails ({error})") from None
        except msgspec.ValidationError:
            raise _CannotTell("lists no token ids") from None
