"""What keeps start-up fast and memory small, guarded without a clock. benchmarks/ has the figures."""

import json
import os
import subprocess
import sys
import tracemalloc

from harness.spec.trace_formats import FORMATS
from harness.workload.scenario import load_scenario

ROW = {"timestamp": 0, "input_length": 600, "output_length": 3, "hash_ids": [1, 2]}
COMMAND = "from harness.cli import main; main()"


def imported_by(code, *arguments, cwd, before="", **variables):
    """The modules that `code` adds to those of `before`, in a process of its own."""
    script = f"""
import atexit, sys
{before}
known = set(sys.modules)
atexit.register(lambda: print("\\n", *set(sys.modules) - known))
{code}
"""
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return set(done.stdout.splitlines()[-1].split())


def libraries(modules):
    return {name.partition(".")[0] for name in modules} - sys.stdlib_module_names


def test_help_imports_click_and_no_command(tmp_path):
    modules = imported_by(COMMAND, "--help", cwd=tmp_path)
    assert libraries(modules) == {"click", "harness"}
    ours = {name.removeprefix("harness.") for name in modules if name.startswith("harness.")}
    assert ours == {"cli", "errors", "util", "util.files", "util.systems"}
    assert "importlib.metadata" not in modules


def test_a_plain_replay_imports_no_judge_no_other_target_and_no_other_reader(tmp_path):
    (tmp_path / "trace.jsonl").write_text(json.dumps(ROW))
    arguments = "replay trace.jsonl --num-workers 8 --report-json summary.json --report-jsonl rows.jsonl"
    modules = imported_by(COMMAND, *arguments.split(), cwd=tmp_path, PYDANTIC_DISABLE_PLUGINS="1")
    assert json.loads((tmp_path / "rows.jsonl").read_text())["terminal_status"] == "completed"
    unwanted = {
        *("aiohttp", "asyncio", "deepdiff", "hypothesis", "jsonschema", "multiprocessing", "pytest", "ruamel", "scipy"),
        *("numpy.ma", "numpy.random", "numpy.testing"),
        *(f"harness.{name}" for name in ("checks", "conformance", "testing", "tools", "view")),
        *(f"harness.targets.{name}" for name in ("command", "dynamo", "http", "live", "schedulers")),
        *({known.module for known in FORMATS.values()} - {FORMATS["mooncake"].module}),
        "harness.workload.synthetic",
    }
    assert not modules & unwanted


def test_detection_imports_only_the_reader_that_the_keys_suggest(tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps(ROW | {"input_length": 20, "chat_id": 1, "parent_chat_id": -1}))
    modules = imported_by("from harness.workload.scenario import load_scenario as l; l('chats.jsonl')", cwd=tmp_path)
    assert modules & {known.module for known in FORMATS.values()} == {FORMATS["qwen-bailian"].module}


def test_the_plugin_imports_nothing_in_a_suite_that_does_not_use_it(tmp_path):
    (tmp_path / "test_own.py").write_text("def test_own(): assert 1 + 1 == 2")
    session = "assert pytest.main(['--assert=plain', '-p', 'no:cacheprovider', {}]) == 0"
    modules = imported_by(
        session.format("'-p', '_replay_harness_plugin'"),
        cwd=tmp_path,
        before="import pytest\n" + session.format(""),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    assert modules == {"_replay_harness_plugin"}


def test_a_hash_id_takes_little_more_than_its_eight_bytes(tmp_path):
    rows, each = 20, 1000
    path = tmp_path / "trace.jsonl"
    prompts = (list(range(10**6 + row * each, 10**6 + (row + 1) * each)) for row in range(rows))
    path.write_text("\n".join(json.dumps(ROW | {"input_length": 512 * each, "hash_ids": ids}) for ids in prompts))
    load_scenario(path)  # The first load builds the models.
    tracemalloc.start()
    try:
        scenario = load_scenario(path)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(scenario.requests) == rows
    assert held < 16 * rows * each
