"""Real signals and writes that really fail, in processes of their own."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from harness.util import files
from tests.builders import aggregated
from tests.integration.plugin.support import case_text

SPEC = aggregated([(number, 8, 2) for number in range(200)])
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and files without a name")

# It says when a write has reached the disk, and then waits for the signal.
PAUSING = """
import signal, sys
from harness.util import files
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
def open_and_pause(file, real=files._open):
    stream = real(file)
    stream.write("half")
    stream.flush()
    print("writing", file=sys.__stderr__, flush=True)
    sys.__stdin__.read()
    return stream
files._open = open_and_pause
"""
# It says when the run is under way.
RUNNING = """
import signal, sys
from harness.cli import output as progress
signal.signal(signal.SIGINT, signal.default_int_handler)
progress._QUIET_S = 0
"""
HARNESS = "from harness.cli import main; main()"
PYTEST = "import pytest, sys; sys.exit(pytest.main())"
UPDATE = ["--conformance", "--conformance-target=offline", "--snapshot-update", "-s", "--assert=plain"]
UPDATE += ["-p", "syrupy", "-p", "_replay_harness_plugin", "-p", "no:cacheprovider"]


def start(folder, script, *arguments, most_bytes=None, stdout=subprocess.PIPE):
    # Python ignores SIGXFSZ, so a write past the limit fails as on a full disk.
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, ({most_bytes},) * 2)\n" * bool(most_bytes)
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-B", "-c", limit + script, *arguments]
    streams = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **streams)


def signalled(process, cue, number):
    with process:
        assert cue in (line := process.stderr.readline()), line + process.stderr.read()
        process.send_signal(number)
        return process.stderr.read()


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(SPEC))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report").write_text("old")
    return tmp_path / "out"


@pytest.fixture
def golden(tmp_path):
    (tmp_path / "a.case.yaml").write_text(case_text())
    (tmp_path / "golden").mkdir()
    (tmp_path / "golden/a.vllm.jsonl").write_text("old")
    return tmp_path / "golden"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGHUP, 129), pytest.param(signal.SIGKILL, -9, marks=LINUX)])
def test_a_signal_during_a_write_leaves_the_old_report_and_no_draft(out, number, status):
    process = start(out.parent, PAUSING + HARNESS, "replay", "spec.json", "--report-jsonl", "out/report")
    assert "Traceback" not in signalled(process, "writing", number)
    assert (process.returncode, contents(out)) == (status, {"report": "old"})


def test_ctrl_c_stops_a_long_run(out):
    flags = ["--input-tokens=8", "--output-tokens=100000", "--request-count=20000", "--replay-concurrency=300"]
    process = start(out.parent, RUNNING + HARNESS, "replay", *flags, "--report-json", "out/report")
    assert signalled(process, "of 20,000 requests", signal.SIGINT).endswith("interrupted\n")
    assert (process.returncode, contents(out)) == (130, {"report": "old"})


MANY = ["--input-tokens=8", "--output-tokens=2", "--request-count=3000", "--request-rate=100"]
API_LOG = """
import harness
log = harness.replay(None, input_tokens=8, output_tokens=2, request_count=3000, request_rate=100).log
harness.write_log(log, "-")
"""


@pytest.mark.parametrize(
    "command",
    [[HARNESS, "replay", *MANY, "--events=-"], [HARNESS, "replay", *MANY, "--print-spec"], [API_LOG]],
    ids=["events", "print-spec", "write_log"],
)
def test_ctrl_z_in_a_pipeline_loses_no_unbuffered_output(tmp_path, monkeypatch, command):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    whole = start(tmp_path, *command).communicate()[0]
    with start(tmp_path, *command) as process:
        # This is past the header, and within a write that is larger than the pipe.
        beginning = process.stdout.read(10_000)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.send_signal(signal.SIGCONT)
        rest = process.stdout.read()
    assert (process.returncode, len(beginning + rest)) == (0, len(whole))


def test_a_full_disk_leaves_the_old_log(out):
    process = start(out.parent, HARNESS, "replay", "spec.json", "--events", "out/report", most_bytes=1000)
    assert process.communicate()[1] == "error: out/report: cannot write: File too large\n"
    assert (process.returncode, contents(out)) == (2, {"report": "old"})


@LINUX
def test_a_full_disk_behind_standard_output_is_an_error(out):
    with open("/dev/full", "w") as full:
        process = start(out.parent, HARNESS, "replay", "spec.json", stdout=full)
    assert (process.communicate()[1], process.returncode) == ("error: cannot write: No space left on device\n", 2)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=LINUX)])
def test_a_signal_during_an_update_leaves_the_old_golden(golden, number):
    process = start(golden.parent, PAUSING + PYTEST, *UPDATE)
    signalled(process, "writing", number)
    assert process.returncode != 0
    assert contents(golden) == {"a.vllm.jsonl": "old"}


def test_a_full_disk_fails_the_cell_and_leaves_the_old_golden(golden):
    process = start(golden.parent, PYTEST, *UPDATE, most_bytes=1000)
    output = "".join(process.communicate())
    assert "golden/a.vllm.jsonl: cannot write: File too large" in output
    assert ("Traceback" in output, "updated golden" in output) == (False, False)
    assert (process.returncode, contents(golden)) == (1, {"a.vllm.jsonl": "old"})


def test_a_file_behind_a_descriptor_is_added_to(out):
    with open(out / "report", "a") as log, files.write_atomically(f"/dev/fd/{log.fileno()}") as stream:
        stream.write(", new")
    assert contents(out) == {"report": "old, new"}


@pytest.mark.parametrize("nameless", [True, False])
def test_a_file_is_replaced_whole_and_keeps_its_permissions(tmp_path, monkeypatch, nameless):
    def write(text, then=lambda: None):
        with files.write_atomically(path) as stream:
            stream.write(text)
            then()

    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path = tmp_path / ("n" * 255)
    write("old")
    path.chmod(0o600)
    with pytest.raises(SystemExit):
        write("half", then=sys.exit)
    assert contents(tmp_path) == {path.name: "old"}
    write("new")
    assert (contents(tmp_path), path.stat().st_mode & 0o777) == ({path.name: "new"}, 0o600)
