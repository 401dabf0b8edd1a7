"""The `dynamo` target, against the real processes. `harness setup dynamo` builds what it needs."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import harness
from harness.targets.dynamo.cluster.target import OPT_IN
from harness.targets.environments import built_python
from tests.builders import DYNAMO_1_6

pytestmark = pytest.mark.skipif(not built_python("dynamo"), reason="needs `harness setup dynamo`")

ROOT = Path(__file__).parents[3]
HARNESS = [sys.executable, "-m", "harness"]


def spec(*prompts, workers=1, output_tokens=2, **rank):
    """One request after another."""
    requests = [
        {"id": f"r{n}", "arrival_time_ms": 0, "input_tokens": 4 * len(ids), "output_tokens": output_tokens}
        | {"hash_ids": ids}
        for n, ids in enumerate(prompts)
    ]
    return {
        "topology": {"kind": "aggregated", "workers": {"initial_workers": workers}},
        "engine": {"rank": {"rules": DYNAMO_1_6, "block_size": 4, "num_gpu_blocks": 1024, **rank}},
        "max_in_flight": 1,
        "trace_block_size": 4,
        "requests": requests,
    }


def saved(tmp_path, document):
    (tmp_path / "spec.json").write_text(json.dumps(document))
    return str(tmp_path / "spec.json")


def of(log, kind, field):
    return [event[field] for event in log.events if event["kind"] == kind]


def in_own_namespace(*command, **env):
    """Whatever this opens, on whatever interface, only loopback exists."""
    start = "import os, sys; from harness.targets.dynamo.cluster.target import raise_loopback; raise_loopback(); "
    start += f"os.execve(sys.argv[1], sys.argv[1:], os.environ | {env!r})"
    whole = ["unshare", "--map-root-user", "--net", sys.executable, "-c", start, *command]
    return subprocess.run(whole, capture_output=True, text=True, cwd=ROOT, timeout=600)


def test_the_handoff_matrix_is_valid():
    for engine, order in (("vllm", "SourceFirst"), ("sglang", "DestinationFirst")):
        for mode in ("full_prompt", "destination_missing"):
            report = harness.handoff_summary(engine, mode, target="dynamo")
            assert report, report.verdict
            assert report.summary["order"] == order
            assert report.summary["destination_stored"]["on_activation"] is None


@pytest.mark.parametrize("target", ["dynamo", "dynamo-online"])
def test_workers_take_turns_and_every_run_starts_cold(target):
    for _ in range(2):
        log = harness.replay(spec([1, 2, 3], [1, 2, 4], [1, 2, 5], workers=2), target=target).log
        assert of(log, "placed", "worker") == [0, 1, 0]
        assert of(log, "admitted", "reused_input_tokens") == [0, 0, 8]
        assert log.header["target_version"] == "1.6.1"


def test_reuse_that_dynamo_does_not_report_is_unknown():
    verdict = harness.compare(spec([1, 2], [1, 2], backend="sglang"), against="dynamo")
    assert verdict, verdict
    assert any("admitted" in line and "not observed by dynamo" in line for line in verdict.not_compared)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("deadlock", ["0 running, 2 waiting", "request small is first in line", "request large holds"]),
        ("more-than-max-num-seqs", ["handoff session limit reached", "takes only max_num_seqs (1) handoffs"]),
    ],
)
def test_the_suite_finds_and_explains_a_fault_of_dynamo(case, words):
    cell = f"fixtures/wire/{case}.case.yaml::vllm-full_prompt-dynamo"
    command = [sys.executable, "-m", "pytest", "--conformance", "--conformance-target=dynamo", cell]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 1
    assert [phrase for phrase in words if phrase not in result.stdout] == []


def test_without_a_namespace_it_runs_only_if_the_user_accepts_open_ports(tmp_path):
    command = [*HARNESS, "compare", saved(tmp_path, spec([1, 2])), "--against", "dynamo"]
    refused = in_own_namespace(*command, PATH=str(tmp_path), **{OPT_IN: ""})
    assert refused.returncode == 3
    assert f"{OPT_IN}=1" in refused.stderr
    accepted = in_own_namespace(*command, PATH=str(tmp_path), **{OPT_IN: "1"})
    assert accepted.returncode == 0, accepted.stdout + accepted.stderr


def descendants(pid):
    parents = {}
    for entry in Path("/proc").glob("[0-9]*"):
        if fields := status(entry.name):
            parents.setdefault(int(fields[1]), []).append(int(entry.name))
    found = list(parents.get(pid, []))
    for child in found:
        found += parents.get(child, [])
    return found


def status(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None


def interfaces_elsewhere(pids):
    """The routed interfaces of each that is in another network namespace. A short-lived helper may be gone by now."""
    found = []
    for pid in pids:
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"):
                found.append({line.split()[0] for line in Path(f"/proc/{pid}/net/route").read_text().splitlines()[1:]})
    return found


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_dynamo_sees_only_loopback_and_ends_with_us(tmp_path, how):
    command = [*HARNESS, "replay", saved(tmp_path, spec([1], output_tokens=4000)), "--target", "dynamo"]
    # A job in the background inherits SIGINT as ignored.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, cwd=ROOT, preexec_fn=heed) as process:
        try:
            eventually(lambda: list(tmp_path.glob("*/*/discovery/v1/instances/*")))
            # The host, the launcher, the frontend and the worker.
            eventually(lambda: len(interfaces_elsewhere(descendants(process.pid))) >= 4)
            family = descendants(process.pid)
            assert set().union(*interfaces_elsewhere(family)) <= {"lo"}
        finally:
            process.send_signal(how)
    assert process.returncode != 0
    eventually(lambda: all((status(pid) or "Z")[0] == "Z" for pid in family))
    assert [path.name for path in tmp_path.iterdir()] == ["spec.json"]


def test_the_url_target_against_dynamos_frontend(tmp_path):
    path = saved(tmp_path, spec([1, 2, 3], [1, 2, 4], [5], output_tokens=3))
    events = tmp_path / "events.jsonl"
    serve = [sys.executable, "-m", "tests.external.real.dynamo_frontend", path, *HARNESS]
    replayed = in_own_namespace(*serve, "replay", path, "--events", str(events), "--target")
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
    _, *lines = map(json.loads, events.read_text().splitlines())
    assert [e["reused_input_tokens"] for e in lines if e["kind"] == "admitted"] == [0, 8, 0]
    assert [(e["status"], e["output_length"]) for e in lines if e["kind"] == "terminal"] == [("completed", 3)] * 3
    compared = in_own_namespace(*serve, "compare", path, "--against")
    assert compared.returncode == 0, compared.stdout + compared.stderr
