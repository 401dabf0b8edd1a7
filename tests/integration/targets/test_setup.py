import os
import threading

import pytest
from click.testing import CliRunner
from filelock import FileLock

from harness.cli import cli
from harness.targets import environments
from harness.targets.system_process import interpreter
from harness.targets.table import TARGETS

# Stands in for Python: `-m venv` copies it, and `-m pip` fails on the arguments that $REFUSE matches.
PYTHON = """#!/bin/sh
echo "$*" >>"$HARNESS_CACHE_DIR/calls"
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; exit; fi
case "$*" in $REFUSE) echo "no matching distribution"; exit 1;; esac
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(PYTHON)
    python.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(python))
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path))
    return lambda: (tmp_path / "calls").read_text().splitlines()


def set_up(*arguments, refuse=""):
    return CliRunner().invoke(cli, ["setup", *arguments], env={"REFUSE": refuse})


def test_it_builds_once_with_progress_and_the_target_finds_it(calls):
    result = set_up("dynamo")
    assert result.stdout.strip() == interpreter(TARGETS["dynamo"], None)
    assert [line[:5] for line in result.stderr.splitlines()] == ["[1/3]", "[2/3]", "[3/3]"]
    assert (set_up("dynamo").stdout, len(calls())) == (result.stdout, 3)
    assert (set_up("dynamo", "--force").stdout, len(calls())) == (result.stdout, 6)


def test_a_failed_build_is_quoted_and_does_not_count(calls):
    result = set_up("dynamo", refuse="*--no-deps*")
    assert (result.exit_code, "no matching distribution" in result.stderr) == (3, True)
    assert environments.built_python("dynamo") is None
    assert set_up("dynamo").exit_code == 0


def test_an_interrupted_build_ends_what_pip_has_started(calls, tmp_path):
    def interrupt(line):
        if "Installing" in line:
            raise KeyboardInterrupt

    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    (tmp_path / "python").write_text(f"{PYTHON}exec 3>{tmp_path}/pipe; sleep 999 & echo Installing collected; wait")
    with pytest.raises(KeyboardInterrupt):
        environments.build("dynamo", interrupt)
    os.set_blocking(reader, True)
    with open(reader) as pipe:
        assert pipe.read() == ""  # It ends only when every process that has it open is gone.
    assert environments.built_python("dynamo") is None


def test_pytorchs_own_index_is_only_a_fallback(calls):
    assert set_up("vllm-scheduler", refuse="*+cpu").exit_code == 0
    assert ["--extra-index-url" in call for call in calls()] == [False, False, True, False, False]


def test_it_says_when_it_waits_for_another(calls):
    said = []
    other = FileLock(f"{environments.folder_of('dynamo')}.lock", thread_local=False)
    other.acquire()

    def progress(line):
        said.append(line)
        other.release()

    builder = threading.Thread(target=environments.build, args=("dynamo", progress))
    builder.start()
    builder.join()
    assert said[0].startswith("waiting for another")
    assert environments.built_python("dynamo")
