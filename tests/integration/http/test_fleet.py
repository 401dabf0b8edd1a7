"""The start of our own servers, and their last words, with a launcher that starts nothing."""

import asyncio
import socket
import sys
from pathlib import Path

import pytest

from harness.errors import TargetError
from harness.targets.servers.fleet import Fleet, Launch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="our own servers need Linux")


def is_free(port):
    with socket.socket() as other:
        try:
            other.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


class Launcher:
    alive = True

    def __init__(self, folder):
        self.folder = folder

    def ask(self, call, _):
        if "arguments" in call:
            self.ports = list(map(int, call["arguments"]))
            self.were_free = list(map(is_free, self.ports))
            for port in self.ports:
                socket.create_server(("127.0.0.1", port)).close()
            Path(call["log"]).write_text("OSError: the cause\n" + "a frame\n" * 500 + "RuntimeError: see above\n")
        return {"pid": 1, "running": False}


def test_ports_are_kept_for_a_server_while_it_starts_and_a_failure_names_its_first_error(tmp_path):
    launcher = Launcher(tmp_path)
    with pytest.raises(TargetError, match="a server did not start: OSError: the cause"):
        asyncio.run(Fleet(launcher, print).provide([Launch(("PORT_0", "PORT_1", "PORT_2"))]))
    assert launcher.were_free == [False] * 3
    assert all(map(is_free, launcher.ports))


@pytest.mark.parametrize(
    "this_run",
    [
        "KeyError: the cause\nRuntimeError: see above\n",
        "OSError: survived\n[TP0] Scheduler hit an exception: Traceback\nKeyError: the cause\nOSError: after\n",
        "OSError: survived\nERROR [core.py:1] EngineCore encountered a fatal error.\n[core.py:1] KeyError: the cause\n",
    ],
    ids=["unannounced", "sglang", "vllm"],
)
def test_a_crash_is_not_blamed_on_an_error_that_the_server_survived(tmp_path, monkeypatch, this_run):
    async def at_once(*_):
        pass

    monkeypatch.setattr(Fleet, "_until_ready", at_once)
    monkeypatch.setattr(Fleet, "_is_running", lambda *_: True)
    fleet, launches = Fleet(Launcher(tmp_path), print), [Launch(("PORT_0",))]
    [server] = asyncio.run(fleet.provide(launches))
    assert asyncio.run(fleet.provide(launches)) == [server]
    with (tmp_path / "server-0/log").open("a") as log:
        log.write(this_run)
    assert fleet.last_words(server) == "KeyError: the cause"
    fleet.stop(but=[])
