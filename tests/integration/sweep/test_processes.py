import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.errors import InputError
from harness.process.pool import CallFailedError, open_pool
from harness.tools.sweep.grid import read_axes
from harness.tools.sweep.measuring import measure
from tests.integration.sweep.support import PATIENCE_S, die, has_closed, hold, listener, read_file, report

ROOT = Path(__file__).parents[3]


def test_a_pool_outlives_errors_and_stops_a_running_call():
    with listener() as server:
        with open_pool(1, files={"a": b"text"}) as pool:
            with pytest.raises(InputError, match="must be NAME=VALUES"):
                pool.submit(read_axes, [""]).result()
            with pytest.raises(CallFailedError, match="FileNotFoundError"):
                pool.submit(read_file, "b").result()
            assert pool.submit(read_file, "a").result() == b"text"
            pool.submit(hold, server.getsockname()[1])
            queued = pool.submit(os.getpid)
            connection, _ = server.accept()
        assert has_closed(connection, wait_s=0)
        assert queued.cancelled()


def measure_or_die(job):
    return die() if job.spec["topology"]["workers"]["initial_workers"] == 2 else measure(job)


def test_a_point_that_kills_its_process_fails_alone_and_is_not_kept(trace, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.tools.sweep.running.measure", measure_or_die)
    status, found = report(trace, "--vary", "num-workers=1..3", "--jobs", 1, "--journal", "kept")
    assert status == 3
    assert [point.get("error") for point in found["points"]] == [None, "its process was killed by signal 9", None]
    assert len(list((tmp_path / "kept").iterdir())) == 2


def measure_or_hold(job):
    return (
        hold(int(os.environ["HOLD_PORT"])) if job.spec["topology"]["workers"]["initial_workers"] == 2 else measure(job)
    )


# The second point is held only once the first is in the journal.
SWEEP_THAT_HANGS = """
import signal
from harness.cli import main
from harness.tools.sweep import running
from tests.integration.sweep.test_processes import measure_or_hold
signal.signal(signal.SIGINT, signal.default_int_handler)
running.measure, running._QUEUED_PER_SLOT = measure_or_hold, 1
main()
"""


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interruption_leaves_no_child_or_folder_and_loses_no_finished_point(trace, tmp_path, runs, ending, status):
    arguments = [str(trace), "--vary", "num-workers=1..3", "--jobs", "1"]
    (scratch := tmp_path / "scratch").mkdir()
    with listener() as server:
        env = os.environ | {"HOLD_PORT": str(server.getsockname()[1]), "PYTHONPATH": str(ROOT), "TMPDIR": str(scratch)}
        with subprocess.Popen([sys.executable, "-c", SWEEP_THAT_HANGS, "sweep", *arguments], env=env) as sweep:
            try:
                connection, _ = server.accept()
                sweep.send_signal(ending)
                assert sweep.wait(PATIENCE_S) == status
            finally:
                sweep.kill()
    assert has_closed(connection)
    deadline = time.monotonic() + PATIENCE_S
    while any(scratch.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert report(*arguments)[0] == 0
    assert len(runs) == 2
