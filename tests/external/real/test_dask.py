"""`sweep` and `hunt` on a real Dask cluster give what they give here."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness.cli import cli
from harness.errors import MissingTargetError
from harness.process.pool import CallFailedError, open_pool
from harness.tools.sweep.measuring import measure
from tests.builders import DYNAMO
from tests.external.real.dask_cluster import LOOPBACK, ROOT, Cluster
from tests.integration.hunt.support import REGISTRY, registered, run_named_batch
from tests.integration.sweep.support import PATIENCE_S, die, has_closed, listener, read_file, report, spec_with_files

pytest.importorskip("distributed", reason="needs the extra `dask`")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "client").mkdir()
    monkeypatch.chdir(tmp_path / "client")
    cluster = Cluster(tmp_path)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


def when_let(port, function, *arguments):
    """Tell the test which Dask worker has this call, and wait for its word."""
    with socket.create_connection((LOOPBACK, port)) as connection:
        connection.sendall(b"%10d" % os.getppid())
        connection.recv(1)
    return function(*arguments)


def next_call(server, cluster):
    """A held call and the number of its worker. A connection that says nothing means that no more will come."""
    connection, _ = server.accept()
    if not (parent := connection.recv(10, socket.MSG_WAITALL)):
        return connection.close()
    return connection, [worker.pid for worker in cluster.workers].index(int(parent))


@contextmanager
def interfering(interfere):
    """Runs `interfere` beside the block, and gives the port on which it takes calls."""
    with listener() as server, ThreadPoolExecutor(1) as thread:
        address, future = server.getsockname(), thread.submit(interfere, server)
        future.add_done_callback(lambda _: server.close())
        try:
            yield address[1]
        finally:
            with suppress(ConnectionError):
                socket.create_connection(address).close()
        future.result()


def test_a_sweep_that_loses_a_worker_midway_equals_the_local_one(cluster, tmp_path, monkeypatch):
    spec = spec_with_files(tmp_path / "client" / "input")
    arguments = (spec, "--vary", "num-workers=2..5", "--vary", "max_num_seqs=1,8", "--sla-ttft-ms", 500, "--fresh")
    local = report(*arguments)
    assert {point["meets_sla"] for point in local[1]["points"]} == {True, False}

    def interfere(server):
        # Both workers hold a point, so the input has been read, and nothing may need it again.
        first = [next_call(server, cluster) for _ in range(2)]
        assert {worker for _, worker in first} == {0, 1}
        shutil.rmtree(spec.parent)
        for connection, _ in first:
            connection.close()
        doomed, victim = next_call(server, cluster)
        cluster.workers[victim].kill()
        assert has_closed(doomed)
        later = []
        while call := next_call(server, cluster):
            connection, worker = call
            later.append((worker, len(cluster.copies(worker))))
            connection.close()
        # Six points were left, the doomed one among them. A seventh result may have died with its worker.
        assert later in ([(1 - victim, 3)] * 6, [(1 - victim, 3)] * 7)

    with interfering(interfere) as port:
        monkeypatch.setattr("harness.tools.sweep.running.measure", partial(when_let, port, measure))
        remote = report(*arguments, "--cluster", cluster.address)
    assert remote == local


def test_a_hunt_that_loses_a_worker_midway_finds_the_local_case(cluster, monkeypatch):
    for name, home in registered().items():
        monkeypatch.setitem(REGISTRY, name, home)
    hunt = ["hunt", "--against", "hits-never-used", "--rules", DYNAMO, "--max-seconds", "600"]
    local = CliRunner().invoke(cli, [*hunt, "--jobs", "1"], catch_exceptions=False)
    (case,) = Path("fixtures/found").iterdir()
    text = case.read_text()
    for folder in ("fixtures", "golden"):
        shutil.rmtree(folder)

    def interfere(server):
        doomed, victim = next_call(server, cluster)
        cluster.workers[victim].kill()
        assert has_closed(doomed)
        while call := next_call(server, cluster):
            call[0].close()

    with interfering(interfere) as port:
        monkeypatch.setattr("harness.tools.hunt.search.run_batch", partial(when_let, port, run_named_batch))
        remote = CliRunner().invoke(cli, [*hunt, "--cluster", cluster.address], catch_exceptions=False)
    assert [worker.poll() for worker in cluster.workers].count(None) == 1
    assert (local.exit_code, remote.exit_code, remote.output, case.read_text()) == (1, 1, local.output, text)


def test_a_call_that_kills_its_process_spares_the_workers(cluster):
    with open_pool(cluster=cluster.address, files={"a": b"text"}) as pool:
        with pytest.raises(CallFailedError, match="killed by signal 9"):
            pool.submit(die).result(PATIENCE_S)
        assert pool.submit(read_file, "a").result(PATIENCE_S) == b"text"
    assert [worker.poll() for worker in cluster.workers] == [None, None]


def test_a_worker_with_other_code_is_refused(cluster, monkeypatch):
    monkeypatch.setattr("harness.process.dask.source_version", lambda: "0.0.1")
    with open_pool(cluster=cluster.address) as pool, pytest.raises(MissingTargetError, match=r"has 0\.0\.1"):
        pool.submit(os.getpid).result(PATIENCE_S)


CLIENT = """
import os, signal, sys
from harness.process.pool import open_pool
from tests.external.real.test_dask import when_let
signal.signal(signal.SIGINT, signal.default_int_handler)
with open_pool(cluster=sys.argv[1]) as pool:
    pool.submit(when_let, int(sys.argv[2]), os.getpid).result()
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_end_of_the_client_stops_its_calls(cluster, ending):
    with listener() as server:
        command = [sys.executable, "-c", CLIENT, cluster.address, str(server.getsockname()[1])]
        with subprocess.Popen(command, cwd=ROOT) as client:
            try:
                connection, _ = next_call(server, cluster)
                client.send_signal(ending)
                client.wait(PATIENCE_S)
            finally:
                client.kill()
    assert has_closed(connection)


LEAVING_CLIENT = """
import os, sys, time
from harness.process.pool import open_pool
for _ in range(5):
    with open_pool(cluster=sys.argv[1]) as pool:
        pool.submit(os.getpid).result()
        for _ in range(200):
            pool.submit(time.sleep, 600)
"""


def test_a_pool_left_with_open_calls_holds_up_neither_the_next_pool_nor_the_exit(cluster):
    command = [sys.executable, "-c", LEAVING_CLIENT, cluster.address]
    client = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert (client.returncode, client.stderr) == (0, "")


def test_the_loss_of_the_scheduler_ends_the_open_calls(cluster):
    with listener() as server, open_pool(cluster=cluster.address) as pool:
        call = pool.submit(when_let, server.getsockname()[1], os.getpid)
        with next_call(server, cluster)[0]:
            cluster.scheduler.kill()
            with pytest.raises(MissingTargetError, match="was lost"):
                call.result(PATIENCE_S)
