"""Calls for a pool's processes, which import them by name, and ways to watch those processes."""

import json
import os
import select
import signal
import socket
import time
from concurrent.futures import Future

import msgspec
from click.testing import CliRunner

from harness.cli import cli
from harness.process.pool import Pool
from harness.process.pool_child import files_folder
from harness.tools.sweep.reporting import SweepReport

PATIENCE_S = 120


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def read_file(name):
    print("this must not disturb the answer")
    return (files_folder() / name).read_bytes()


def hold(port):
    """Say that the call has begun, and never end. The connection closes when the process does."""
    with socket.create_connection(("127.0.0.1", port)):
        time.sleep(10 * PATIENCE_S)


def listener():
    server = socket.create_server(("127.0.0.1", 0))
    server.settimeout(PATIENCE_S)
    return server


def has_closed(connection, wait_s=PATIENCE_S):
    with connection:
        return bool(select.select([connection], [], [], wait_s)[0]) and connection.recv(1) == b""


class InlinePool(Pool):
    """Runs each call at once in this process, which spares a test the start of an interpreter."""

    slots = 1

    def __init__(self, calls):
        self._calls = calls

    def submit(self, fn, /, *args):
        self._calls.append(args)
        future = Future()
        try:
            future.set_result(fn(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def invoke(*arguments):
    return CliRunner().invoke(cli, ["sweep", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    result = invoke(*arguments, "--report-json", "-")
    assert result.stdout, result.stderr
    found = json.loads(result.stdout)
    # A key that the schema lacks would be dropped.
    assert msgspec.convert(found, SweepReport) == found
    return result.exit_code, found


def write_trace(path, lengths, gap_ms=10):
    rows = [
        {
            "timestamp": n * gap_ms,
            "input_length": length,
            "output_length": 8,
            "hash_ids": list(range(n * 99, n * 99 + -(-length // 512))),
        }
        for n, length in enumerate(lengths)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def spec_with_files(folder):
    """A spec that names a trace, a timing model and a policy file, each relative to itself."""
    folder.mkdir()
    write_trace(folder / "trace.jsonl", [400, 1500] * 10)
    terms = {"pass_ms": 5, "prefill_token_ms": 0.1, "decode_request_ms": 0.2, "context_token_ms": 0.001}
    (folder / "timing.json").write_text(json.dumps({"type": "linear", **terms}))
    queues = {
        "default_policy_family": "all",
        "uncached_isl_buckets": [{"min_tokens": 0, "bucket": "any"}],
        "policy_classes": [{"name": "only", "policy_family": "all", "cache_bucket": "any", "quantum": 1}],
    }
    (folder / "queues.yaml").write_text(json.dumps(queues))
    spec = {
        "topology": {"kind": "aggregated", "workers": {"initial_workers": 1}},
        "engine": {"rank": {"timing_model": {"type": "linear_file", "path": "timing.json"}}},
        "adapters": {"placement": {"provider": "kv_router", "config": {"router_policy_config": "queues.yaml"}}},
        "trace": {"path": "trace.jsonl"},
    }
    (folder / "spec.json").write_text(json.dumps(spec, indent=1))
    return folder / "spec.json"
