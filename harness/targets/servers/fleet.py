"""The servers that the harness starts. They are kept from one run to the next, for as long as the settings stay."""

import asyncio
import re
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from harness.errors import TargetError, UnsupportedError
from harness.process.group import stderr_tail
from harness.targets.http.client import Client
from harness.targets.http.endpoint import Endpoint
from harness.targets.servers.engine import ANSWER_S, Server
from harness.targets.system_process import SystemProcess

_START_S, _POLL_S = 300.0, 0.05
_PORT = re.compile(r"PORT_(\d)")
_ERROR = re.compile(r"(?:^|\] )((?:\w+\.)*(\w+(?:Error|Exception))\b.*)$", re.MULTILINE)
_FATAL = re.compile(r" hit an exception: |EngineCore encountered a fatal error|EngineCore failed to start")
"""How SGLang and vLLM announce the error that ends them."""
_PLACE = re.compile(r'File "[^"]*?([^"/]+)", line \d+, in (\w+)')


class Launch(NamedTuple):
    """How a server is started. `PORT_0` is its own port, and `PORT_1` and so on are further free ones."""

    arguments: tuple[str, ...]
    environment: tuple[tuple[str, str], ...] = ()


@dataclass(slots=True)
class _Started:
    launch: Launch
    folder: Path
    ports: list[socket.socket]
    pid: int | None
    survived: int = 0
    """The bytes that it had logged when this run began."""


class Fleet:
    def __init__(self, launcher: SystemProcess, adjust: Callable[[Server], None]) -> None:
        self.launcher, self.adjust = launcher, adjust
        self._servers: dict[Endpoint, _Started] = {}
        self._numbers = count()

    async def provide(self, launches: list[Launch]) -> list[Endpoint]:
        """Have a server for each of these, and no other."""
        spare = [endpoint for endpoint, started in self._servers.items() if self._is_running(started)]
        kept: list[Endpoint | None] = []
        for launch in launches:
            kept.append(next((one for one in spare if self._servers[one].launch == launch and one not in kept), None))
        self.stop(but=kept)
        endpoints = [found or self._fork(launch) for found, launch in zip(kept, launches, strict=True)]
        try:
            for endpoint in endpoints:
                if endpoint not in kept:
                    await self._until_ready(endpoint)
        except BaseException:
            self.stop(but=kept)
            raise
        for started in self._servers.values():
            started.survived = (started.folder / "log").stat().st_size
        return endpoints

    def stop(self, but: list[Endpoint | None]) -> None:
        for endpoint in self._servers.keys() - but:
            if self.launcher.alive:
                self.signal(endpoint, signal.SIGKILL)
            for port in self._servers.pop(endpoint).ports:
                port.close()

    def set_pace(self, endpoint: Endpoint, pass_ms: float) -> None:
        fresh = self._servers[endpoint].folder / "next"
        fresh.write_text(str(pass_ms / 1000), encoding="ascii")
        fresh.replace(fresh.with_name("pace"))

    def signal(self, endpoint: Endpoint, number: int) -> None:
        if (started := self._servers[endpoint]).pid is not None:
            self.launcher.ask({"pid": started.pid, "signal": number}, _START_S)
        if number == signal.SIGKILL:
            started.pid = None

    async def replace(self, endpoint: Endpoint) -> Endpoint:
        old = self._servers[endpoint]
        self.stop(but=[other for other in self._servers if other != endpoint])
        new = self._fork(old.launch)
        (old.folder / "pace").replace(self._servers[new].folder / "pace")
        await self._until_ready(new)
        return new

    def last_words(self, endpoint: Endpoint) -> str | None:
        """Return the error that ended it: not one that it survived, and not one that the crash brought after it."""
        started = self._servers[endpoint]
        text = (started.folder / "log").read_bytes()[started.survived :].decode(errors="replace")
        fatal = _FATAL.search(text)
        if not (error := _ERROR.search(text, fatal.end() if fatal else 0)):
            return None
        places = _PLACE.findall(text, 0, error.start())
        return endpoint.quoted(error[1]) + "".join(f" in {function} of {file}" for file, function in places[-1:])

    def _is_running(self, started: _Started) -> bool:
        return started.pid is not None and self.launcher.ask({"pid": started.pid}, _START_S)["running"]

    def _fork(self, launch: Launch) -> Endpoint:
        folder, reserved = self.launcher.folder / f"server-{next(self._numbers)}", [_reserve_port() for _ in range(3)]
        ports = [port.getsockname()[1] for port in reserved]
        folder.mkdir()

        def with_ports(text: str) -> str:
            return _PORT.sub(lambda found: str(ports[int(found[1])]), text)

        environment = {name: with_ports(value) for name, value in launch.environment}
        environment |= {"_HARNESS_PACE_FILE": str(folder / "pace")}
        call = {"arguments": list(map(with_ports, launch.arguments)), "environment": environment}
        endpoint = Endpoint(f"http://127.0.0.1:{ports[0]}/v1")
        started = self._servers[endpoint] = _Started(launch, folder, reserved, None)
        self.set_pace(endpoint, 0.0)
        (folder / "log").touch()
        started.pid = self.launcher.ask(call | {"log": str(folder / "log")}, _START_S)["pid"]
        return endpoint

    async def _until_ready(self, endpoint: Endpoint) -> None:
        started = self._servers[endpoint]
        async with Client(endpoint) as client:
            with suppress(TimeoutError):
                async with asyncio.timeout(_START_S):
                    while self._is_running(started):
                        with suppress(TargetError):
                            if await client.models(ANSWER_S):
                                return
                        await asyncio.sleep(_POLL_S)
        words = self.last_words(endpoint) or ""
        if re.match(r"(\w+\.)*(ValueError|ValidationError|AssertionError)", words):
            raise UnsupportedError(f"its server does not start with these settings: {words}")
        tail = stderr_tail((started.folder / "log").read_bytes())
        raise TargetError(f"a server did not start: {words or 'it names no error'}.{tail}")


def _reserve_port() -> socket.socket:
    """Bind a free port without listening. Linux then gives it to no one by chance, but a server may listen on it.

    A port that is merely found free can go, within the seconds of a start, to one of the servers' own sockets.
    """
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved
