"""Holds SGLang's schedulers for the harness. A script, whose interpreter has SGLang but maybe not us.

SGLang's settings and process groups are global, and it is slow to import. So it is imported once, and each scheduler
runs in a fork.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from harness.targets.schedulers import runner_protocol as protocol
    from harness.targets.schedulers import sglang_loop, sglang_startup
else:
    import runner_protocol as protocol
    import sglang_startup

    if find_spec("numpy"):  # Otherwise `serve` says what is missing.
        import sglang_loop


class ForkedRank:
    """A `Rank` that passes each call on to its own process."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._pipe, theirs = Pipe()
        self._pid = os.fork()
        if not self._pid:
            self._pipe.close()
            _host(theirs, settings)
        theirs.close()
        try:
            self._answer()
        except Exception:
            self.close()
            raise

    def choose(self, now_ms: float, mail: list[protocol.Mail]) -> Any:
        return self._call("choose", now_ms, mail)

    def deliver(self, now_ms: float, mail: list[protocol.Mail]) -> Any:
        return self._call("deliver", now_ms, mail)

    def read_kv(self, request: str) -> Any:
        return self._call("read_kv", request)

    def holdings(self) -> Any:
        return self._call("holdings")

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._pipe.close()

    def _call(self, *call: Any) -> Any:
        self._pipe.send(call)
        return self._answer()

    def _answer(self) -> Any:
        answer = self._pipe.recv()
        if "result" not in answer:
            raise protocol.Relayed(answer)
        return answer["result"]


def _host(pipe: Connection, settings: dict[str, Any]) -> NoReturn:
    def exchange(result: Any) -> Any:
        try:
            pipe.send({"result": result})
            return pipe.recv()
        except (EOFError, OSError):
            os._exit(0)

    try:
        sglang_loop.SteppedLoop(settings, exchange).run()
    except BaseException as error:  # A panic of the compiled radix tree is no Exception.
        pipe.send(protocol.describe(error, sglang_startup.folder()))
    finally:
        os._exit(1)


def _load() -> None:
    sglang_startup.load()
    gc.freeze()  # Or each fork would copy the pages that the collector visits.


if __name__ == "__main__":
    del sys.path[0]  # This folder has an `sglang` of its own.
    protocol.serve("sglang", _load, ForkedRank)
