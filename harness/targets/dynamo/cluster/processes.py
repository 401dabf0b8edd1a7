"""Our end of `launcher.py`: starting and killing Dynamo's processes, and reading what they log."""

import asyncio
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from harness.process.group import stderr_tail
from harness.process.rpc import Json, RpcProcess

_SCRIPT = Path(__file__).with_name("launcher.py")
_ANSWER_S = 300
_ENVIRONMENT = {
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_REQUEST_PLANE": "tcp",
    "DYN_EVENT_PLANE": "zmq",
    "DYN_EVENT_PLANE_HOST": "127.0.0.1",
    "DYN_TCP_RPC_HOST": "127.0.0.1",
    "DYN_SYSTEM_HOST": "127.0.0.1",
    "DYN_TCP_RESPONSE_STREAM_HOST": "lo",
    # A prefill worker listens on IPv4 but announces this address, where the relay is.
    "DYN_HTTP_RPC_HOST": "::1",
    # Otherwise one refused handoff makes the frontend refuse every request for 5 s.
    "DYN_RUNTIME_INHIBITED_DURATION_SECS": "0",
    "DYN_LOG": "info",
    "DYN_LOGGING_JSONL": "1",
    "RUST_BACKTRACE": "0",
    "NO_PROXY": "*",
    "no_proxy": "*",
    # The launcher forks, so it must have no threads.
    "OPENBLAS_NUM_THREADS": "1",
}
_CLEARED_PREFIXES = ("DYN_", "ETCD_", "NATS_", "OTEL_", "MODEL_EXPRESS")
_UUID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_DETAILS = ("error", "prompt_tokens", "num_gpu_blocks", "max_model_len")


@dataclass(slots=True, eq=False)
class Process:
    name: str
    pid: int
    log: Path
    instance: int | None = None
    """Dynamo's id of a worker, once it has had a request."""
    received: set[str] = field(default_factory=set)
    warnings: dict[str, str] = field(default_factory=dict)
    """The first warning or error about each request. Both go by Dynamo's request id."""
    too_long: dict[int, str] = field(default_factory=dict)
    """Its scheduler's refusals, by prompt length: a prefill worker logs them under an id of its own."""
    last_warning: str | None = None
    """The latest that names no request."""
    _read: int = 0

    def catch_up(self) -> None:
        """Read what it has logged since the last call."""
        with suppress(FileNotFoundError), self.log.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._read += len(line)
                with suppress(ValueError, KeyError, TypeError):
                    self._take(line)

    def _take(self, line: bytes) -> None:
        if b'"request received"' in line:
            entry = json.loads(line)
            self.received.add(entry["request_id"])
            self.instance = int(entry["instance_id"])
        elif b"x-dynamo-request-id" in line:
            return  # It only calls our header deprecated.
        elif b'"level":"WARN"' in line or b'"level":"ERROR"' in line:
            entry = json.loads(line)
            text = ", ".join([entry["message"], *(f"{key}={entry[key]}" for key in _DETAILS if key in entry)])
            if text.startswith("rejecting request"):
                self.too_long[entry["prompt_tokens"]] = text
            elif about := _UUID.search(line):
                self.warnings.setdefault(entry.get("request_id") or about[0].decode(), text)
            else:
                self.last_warning = text

    def stderr_tail(self) -> str:
        return stderr_tail(self.log.read_bytes()) if self.log.exists() else ""


class Launcher:
    """A running `launcher.py`. It stays in our own process group, with all that it starts."""

    def __init__(self, python: str) -> None:
        env = dict.fromkeys(key for key in os.environ if key.startswith(_CLEARED_PREFIXES)) | _ENVIRONMENT
        self._process = RpcProcess("the launcher of Dynamo's programs", [python, str(_SCRIPT)], env, group=None)
        self.version = self._process.read_greeting()

    async def spawn(self, name: str, program: str, arguments: list[str], folder: Path, **env: str) -> Process:
        log = folder / f"{len(list(folder.glob('*.log')))}.log"
        log.touch()
        env |= {"DYN_FILE_KV": str(folder / "discovery"), "HOME": str(folder)}
        answer = await self._ask(program=program, arguments=arguments, folder=str(folder), log=str(log), env=env)
        return Process(name, answer["pid"], log)

    async def kill(self, *processes: Process) -> None:
        """Kill them, and wait until they are dead."""
        await self._ask(kill=[process.pid for process in processes])

    async def running(self) -> list[int]:
        return list((await self._ask(kill=[]))["running"])

    async def _ask(self, **call: object) -> Json:
        return await asyncio.to_thread(self._process.ask, call, _ANSWER_S)
