"""Talking to one server: its models, its version, and streamed completions."""

import errno
import json
import resource
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import aiohttp
import msgspec

from harness.errors import InputError, TargetError
from harness.targets.http.endpoint import Endpoint
from harness.targets.http.reply import Chunk
from harness.targets.http.sse import EventParser

_MAX_BYTES = 1 << 24
"""Of one event, or of a body that is no stream."""
_VERSIONS = {"/version": "version", "/props": "build_info", "/server_info": "version", "/get_server_info": "version"}
"""Where vLLM, llama.cpp, SGLang and its earlier versions give theirs."""
SETUP_ERRORS = frozenset({401, 403, 404, 405, *range(300, 400)})
"""Statuses that are about the URL, the model or the key, and not about the request."""
_DONE = b"[DONE]"
_CHUNK_KEYS = {"choices", "usage", "error"}
_SCHEME_HINT = "; check whether the URL needs http:// or https://"


class StreamError(Exception):
    """One request went wrong. The message holds no secret."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, or the one that an error inside a stream names."""


class UnreachableError(StreamError):
    """No connection could be made."""


class SilenceError(StreamError):
    """A page did not come in time."""


class Client:
    """Use it with `async with`. It follows no redirect and no proxy setting, so secrets go to one host only."""

    def __init__(self, endpoint: Endpoint, headers: Mapping[str, str] | None = None) -> None:
        self.endpoint = endpoint
        self.model_name = ""
        self.card: dict[str, Any] = {}
        """The model's name and what `/v1/models` says of it, once `model` has chosen it."""
        self._headers = {"Accept-Encoding": "identity", **(headers or {})}
        if endpoint.authorization:
            self._headers["Authorization"] = endpoint.authorization

    async def __aenter__(self) -> Self:
        _raise_open_files_limit()
        # aiohttp's own context would read SSL_CERT_FILE only once, as it is imported.
        tls = ssl.create_default_context() if self.endpoint.base.startswith("https:") else True
        self._session = aiohttp.ClientSession(
            # A limit would queue requests here, and on a reused connection tokens come late and in clumps.
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls),
            timeout=aiohttp.ClientTimeout(total=None),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def models(self, timeout_s: float) -> dict[str, dict[str, Any]]:
        """Return the listed models, if any, by name. Raises TargetError if it will not talk to us."""
        try:
            listing = _object(await self._call("GET", f"{self.endpoint.base}/models", None, timeout_s)) or {}
        except StreamError as error:
            if error.status in (404, 405, 501):
                return {}
            raise self.unusable(error) from None
        data = listing.get("data")
        entries = [entry for entry in data if isinstance(entry, dict)] if isinstance(data, list) else []
        return {entry["id"]: entry for entry in entries if isinstance(entry.get("id"), str)}

    async def model(self, timeout_s: float) -> str:
        """Return the model that the URL names, or else the server's only one."""
        names, given, base = await self.models(timeout_s), self.endpoint.model, self.endpoint.base
        if given is not None:
            self.model_name, self.card = given, names.get(given, {})
            return given
        if not names:
            raise TargetError(f"{base}/models lists no model; check the URL, or end it with #model=NAME")
        if len(names) > 1:
            listed = self.endpoint.quoted(", ".join(names))
            raise InputError(f"{base} has several models ({listed}); end the URL with #model=NAME")
        [(self.model_name, self.card)] = names.items()
        return self.model_name

    async def version(self, timeout_s: float) -> str | None:
        for path, key in _VERSIONS.items():
            try:
                version = (await self.get(path, timeout_s)).get(key)
            except StreamError:
                continue
            if isinstance(version, str) and version:
                return self.endpoint.quoted(version)
        return None

    def unusable(self, error: StreamError) -> TargetError:
        hint = f"; put its API key in {self.endpoint.key_variable}" if error.status in (401, 403) else ""
        if error.status is None and not isinstance(error, UnreachableError):
            hint = _SCHEME_HINT
        return TargetError(f"the server at {self.endpoint.base} cannot be used: {error}{hint}")

    async def stream(
        self, body: Mapping[str, Any], accepted: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncGenerator[Chunk | None]:
        """Yield a completion's chunks, and None for `[DONE]`. Raises StreamError. The caller sets the deadline.

        `accepted` is awaited once the server has answered with status 200.
        """
        try:
            async with self._session.post(
                self._with_query(f"{self.endpoint.base}/completions"),
                data=msgspec.json.encode(body),
                headers={"Content-Type": "application/json"},
                allow_redirects=False,
            ) as response:
                await self._require_success(response)
                if response.content_type == "application/json":
                    self._chunk(b"", await _body(response))
                    raise StreamError("the server answered with one JSON document instead of a stream")
                if accepted:
                    await accepted()
                async for name, data in _events(response.content):
                    if data.strip() == _DONE:
                        yield None
                        return
                    yield self._chunk(name, data)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise self._transport_error(error) from None

    async def complete(self, body: Mapping[str, Any]) -> Chunk:
        """Return a completion that is not streamed. Raises StreamError. The caller sets the deadline."""
        whole = {key: value for key, value in body.items() if key != "stream_options"} | {"stream": False}
        return self._chunk(b"", await self._call("POST", f"{self.endpoint.base}/completions", whole, None))

    async def get(self, path: str, timeout_s: float) -> dict[str, Any]:
        return _object(await self.read(path, timeout_s)) or {}

    async def read(self, path: str, timeout_s: float, method: str = "GET") -> bytes:
        """Call a path beside `/v1`. Raises StreamError."""
        return await self._call(method, self.endpoint.base.removesuffix("/v1") + path, None, timeout_s)

    async def _call(self, method: str, url: str, body: object, timeout_s: float | None) -> bytes:
        timeout = aiohttp.ClientTimeout(total=timeout_s)
        try:
            async with self._session.request(
                method, self._with_query(url), json=body, timeout=timeout, allow_redirects=False
            ) as response:
                await self._require_success(response)
                return await _body(response)
        except TimeoutError:
            raise SilenceError(f"no answer within {timeout_s:g} s") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise self._transport_error(error) from None

    def _with_query(self, url: str) -> str:
        return f"{url}{'&' if '?' in url else '?'}{self.endpoint.query}" if self.endpoint.query else url

    async def _require_success(self, response: aiohttp.ClientResponse) -> None:
        status = response.status
        if 300 <= status < 400:
            raise StreamError(f"HTTP {status}: redirects are not followed, so give the final URL", status)
        if status != 200:
            raise StreamError(f"HTTP {status}: {self._error_text(await _body(response))}".removesuffix(": "), status)

    def _chunk(self, name: bytes, data: bytes) -> Chunk:
        chunk = _object(data)
        if name == b"error" or (chunk and (chunk.get("error") or chunk.get("object") == "error")):
            code = _error_of(chunk or {}).get("code")
            raise StreamError(f"error inside HTTP 200: {self._error_text(data)}", code if type(code) is int else None)
        if chunk is None:
            raise StreamError(f"a chunk is not a JSON object: {self._error_text(data)}")
        return chunk

    def _error_text(self, data: bytes) -> str:
        document = _object(data)
        if document is None:
            return self.endpoint.quoted(data.decode(errors="replace"))
        said = _error_of(document).get("message") or document.get("error") or document.get("detail") or document
        return self.endpoint.quoted(said if isinstance(said, str) else json.dumps(said))

    def _transport_error(self, error: Exception) -> StreamError | TargetError:
        if own := _local_error(error):
            return own
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            cause = getattr(error.certificate_error, "verify_message", "unknown cause").rstrip(".")
            return UnreachableError(f"its certificate is refused ({cause}); SSL_CERT_FILE names the ones to trust")
        if isinstance(error, aiohttp.ClientSSLError):
            return UnreachableError(self.endpoint.quoted(f"no TLS connection ({error.os_error})") + _SCHEME_HINT)
        if isinstance(error, aiohttp.ClientConnectorError):
            return UnreachableError(self.endpoint.quoted(f"no connection ({error.os_error})"))
        return StreamError(self.endpoint.quoted(f"the connection broke ({type(error).__name__})"))


def _object(data: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(data.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _error_of(document: dict[str, Any]) -> dict[str, Any]:
    inner = document.get("error")
    return inner if isinstance(inner, dict) else document


async def _body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    while len(body) < _MAX_BYTES and (data := await response.content.readany()):
        body += data
    return bytes(body)


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[tuple[bytes, bytes]]:
    """Yield the name and data of each event that bears on the completion, and skip others, such as pings."""
    parser, ended = EventParser(), False
    while not ended:
        received = await content.readany()
        ended = not received
        for name, data in parser.feed(received):
            if name in (b"message", b"error") or data.strip() == _DONE or _CHUNK_KEYS & (_object(data) or {}).keys():
                yield name, data
        if parser.pending_bytes > _MAX_BYTES:
            raise StreamError(f"an event is longer than {_MAX_BYTES >> 20} MiB")


def _raise_open_files_limit() -> None:
    """Raise the soft limit, which is often 256 or 1,024: each request in flight takes a descriptor."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        # macOS has no hard limit, but refuses an endless soft one.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, 1 << 20) if hard == resource.RLIM_INFINITY else hard, hard)
        )


def _local_error(error: Exception) -> TargetError | None:
    """Say what this host lacked, if the error is none of the server's doing."""
    match error.errno if isinstance(error, OSError) else None:
        case errno.EMFILE:
            lack = f"reached its limit of {resource.getrlimit(resource.RLIMIT_NOFILE)[0]} open files (ulimit -n)"
        case errno.ENFILE:
            lack = "reached the system's limit on open files"
        case errno.EADDRNOTAVAIL | errno.EADDRINUSE:
            lack = "found no free local port or address"
        case errno.ENOBUFS | errno.ENOMEM:
            lack = "ran out of memory for connections"
        case _:
            return None
    return TargetError(
        f"the harness {lack}, which is no fault of the server. Each request in flight takes a connection: "
        "raise the limit, or send fewer at once with --replay-concurrency"
    )
