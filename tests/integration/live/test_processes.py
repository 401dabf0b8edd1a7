import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.errors import TargetError, UnsupportedError
from harness.handoff import frames
from harness.handoff.protocol import Order
from harness.targets.base import TargetOptions
from harness.targets.live.fleet import Fleet, fork_server
from harness.targets.live.target import LiveTarget
from harness.workload.scenario import load_scenario
from tests.builders import aggregated, disaggregated
from tests.integration.live.bench import IDENTITY

SMALL = disaggregated([(0, 8, 2)], speedup_ratio=100, kv_transfer_bandwidth=100)
ENDLESS = disaggregated([(0, 8, 2)], timing_model={"type": "fixed", "prefill_ms": 9e9, "decode_ms": 1})

# Without a guard for __main__, as users write them. It says which processes it has once a request is on its way.
SCRIPT = """
import json, resource, signal, sys
from harness.targets.live import dispatch
from harness.targets.live import fleet
from harness.targets.live.target import LiveTarget
from harness.workload.scenario import load_scenario
signal.signal(signal.SIGINT, signal.default_int_handler)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
send = dispatch.Dispatcher.send
def announce(self, *args):
    dispatch.Dispatcher.send = send
    workers = [worker.process.pid for workers in self._fleet.pools.values() for worker in workers]
    print(fleet.fork_server.get().process.pid, *workers, flush=True)
    send(self, *args)
dispatch.Dispatcher.send = announce
log = LiveTarget().run(load_scenario(json.loads(sys.argv[1])))
print(sum(event.get("status") == "completed" for event in log.events))
"""


def run(spec, **options):
    return LiveTarget(TargetOptions(**options)).run(load_scenario(spec))


def statuses(log):
    return [event["status"] for event in log.events if event["kind"] == "terminal"]


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def is_zombie(pid):
    """An orphan stays one until init gets round to it."""
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return False


@pytest.fixture
def workers(monkeypatch):
    """The run's workers by pool. `workers["then"]` is called with them just before the clock's first request."""
    seen, start = {}, Fleet.start

    def start_and_tell(fleet, *args):
        start(fleet, *args)
        then = seen.pop("then", lambda: None)
        seen.update({pool: workers[0] for pool, workers in fleet.pools.items()})
        then()

    monkeypatch.setattr(Fleet, "start", start_and_tell)
    yield seen
    assert seen
    assert not any(exists(worker.process.pid) for worker in seen.values())


def test_each_worker_is_a_process_that_ends_with_the_run(workers):
    assert statuses(run(SMALL)) == ["completed"]
    assert len({os.getpid(), workers["prefill"].process.pid, workers["decode"].process.pid}) == 3


def test_a_crash_is_reported_with_the_workers_error_output(workers):
    workers["then"] = lambda: workers["decode"].channel._stream.write(b"\1\0\0\0\0\0\0\0?")
    with pytest.raises(TargetError, match=r"(?s)decode worker 0 .*Traceback.*UnpicklingError"):
        run(ENDLESS)


def test_a_killed_worker_is_reported(workers):
    workers["then"] = lambda: os.kill(workers["prefill"].process.pid, signal.SIGKILL)
    with pytest.raises(TargetError, match="prefill worker 0 was killed by signal 9"):
        run(ENDLESS)


def test_a_frozen_worker_is_a_stall_that_names_the_request(workers):
    workers["then"] = lambda: os.kill(workers["decode"].process.pid, signal.SIGSTOP)
    last = run(SMALL, timeout_s=0.2).events[-1]
    assert (last["kind"], last["requests"]) == ("stalled", ["r0"])


def test_bad_callers_are_turned_away_and_the_worker_goes_on(workers):
    def reply_to(data):
        with socket.create_connection(("127.0.0.1", workers["prefill"].ready.port), timeout=30) as caller:
            caller.sendall(data)
            reply = b"".join(iter(lambda: caller.recv(4096), b""))
        return [type(frame.message) for frame in frames.Decoder(IDENTITY).feed(reply)]

    def call():
        wrong_order = frames.Register("Destination", 0, Order.DESTINATION_FIRST, "vllm")
        assert reply_to(b"NOPE\1\0\0\0") == []
        assert reply_to(frames.PREAMBLE + frames.encode(IDENTITY, frames.Complete())) == []
        assert reply_to(frames.PREAMBLE + frames.encode(IDENTITY, wrong_order)) == [frames.Refusal]

    workers["then"] = call
    assert statuses(run(SMALL)) == ["completed"]


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_caller(ending, tmp_path):
    # The crowd has more handoffs in flight than the script may open files.
    crowd = disaggregated([(0, 4, 1)] * 150, speedup_ratio=100, kv_transfer_bandwidth=100)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", json.dumps(ENDLESS if ending else crowd)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as caller:
        pids = [int(pid) for pid in caller.stdout.readline().split()]
        if ending:
            caller.send_signal(ending)
        output, errors = caller.stdout.read(), caller.stderr.read()
    assert len(pids) == 3, errors
    assert (caller.returncode, output) == ((-ending, "") if ending else (0, "150\n")), errors
    deadline = time.monotonic() + 30 * (ending == signal.SIGKILL)
    while (left := [pid for pid in pids if exists(pid) and not is_zombie(pid)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert left == []


def test_it_runs_in_threads_and_inside_an_event_loop():
    async def inside():
        return run(SMALL)

    with ThreadPoolExecutor(3) as threads:
        logs = [*threads.map(run, [SMALL] * 3), asyncio.run(inside())]
    assert [statuses(log) for log in logs] == [["completed"]] * 4


def test_a_fork_of_the_caller_leaves_its_fork_server_alone():
    server = fork_server.get()
    if (pid := os.fork()) == 0:
        os._exit(server.usable)
    assert os.waitpid(pid, 0)[1] == 0
    assert statuses(run(SMALL)) == ["completed"]
    assert fork_server.get() is server


def test_a_dead_fork_server_is_replaced():
    process = fork_server.get().process
    process.kill()
    process.wait()
    assert statuses(run(SMALL)) == ["completed"]


def test_a_run_of_minutes_is_announced_before_it_starts(monkeypatch, caplog):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(Fleet, "start", interrupt)
    with caplog.at_level(logging.WARNING, "harness"), pytest.raises(KeyboardInterrupt):
        run(aggregated([(0, 4, 1), (600_000, 4, 1)]))
    assert "span 10 minutes. --arrival-speedup-ratio" in caplog.text


def test_too_many_workers_are_refused():
    with pytest.raises(UnsupportedError, match="at most 256"):
        run(aggregated([(0, 4, 1)], workers=257))
