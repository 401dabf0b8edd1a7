"""vLLM's and SGLang's own servers: planted bugs, and the same servers as a user's, by their URLs."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness.comparison import compare_targets
from harness.conformance.cases import load_cells
from harness.errors import InputError
from harness.targets.base import TargetOptions
from harness.targets.environments import built_python
from harness.targets.registry import find_target
from harness.util.package_data import built_in
from tests.external.real import server_bugs

TRACE = Path(__file__).parents[3] / "examples" / "chat.jsonl"


class Servers:
    """One import of an engine, whose servers can be given a bug."""

    def __init__(self, engine, folder):
        self.engine, self._choice, python = engine, folder / "choice", folder / "python"
        command = shlex.join([built_python(f"{engine}-server"), server_bugs.__file__, str(self._choice)])
        python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        python.chmod(0o755)
        self.target = find_target(f"{engine}-server", TargetOptions(python=str(python)))

    def compare(self, case, bug=""):
        self._choice.write_text(bug and f"{self.engine}_{bug}")
        (cell,) = (
            c for c in load_cells(built_in("fixtures") / f"servers/{case}.case.yaml") if c.engine_type == self.engine
        )
        return compare_targets(cell.scenario, self.target.name, "offline", None, (find_target("offline"), self.target))

    @property
    def urls(self):
        """Those of the last run, inside a `with` block of the target. The reference is last."""
        return [endpoint.base for endpoint in self.target._fleet._servers]

    @property
    def pids(self):
        return [started.pid for started in self.target._fleet._servers.values()]


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def servers(request, tmp_path_factory):
    if not built_python(f"{request.param}-server"):
        pytest.skip(f"needs `harness setup {request.param}-server`")
    return Servers(request.param, tmp_path_factory.mktemp("servers"))


def rules(verdict):
    return [finding.rule for finding in verdict.findings]


def test_a_leak_of_one_block_is_found(servers):
    verdict = servers.compare("single/cancel-while-decoding", "leak")
    assert rules(verdict) == ["no-leak"], verdict
    assert "still holds 1 block" in verdict.findings[0].message


def test_a_transfer_of_one_wrong_block_is_found(servers):
    verdict = servers.compare("pair/source-reuses", "wrong_transfer")
    assert rules(verdict) == ["no-wrong-token"], verdict


@pytest.mark.parametrize("servers", ["vllm"], indirect=True)
def test_a_server_that_claims_one_block_too_many_is_found_in_a_burst(servers):
    verdict = servers.compare("single/burst-async", "one_block_short")
    assert "causal" in rules(verdict), verdict


def test_a_url_needs_no_engine_arguments_and_refuses_wrong_ones(servers):
    with servers.target:
        assert servers.compare("single/stores-and-reuses").ok
        url = servers.urls[-1]
        verdict = harness.compare(TRACE, target=url, against="offline", replay_concurrency=1, max_requests=6)
        assert verdict.ok, verdict
        assert {"no-leak", "stored-once", "reuse-was-stored"} <= set(verdict.passed)
        with pytest.raises(InputError, match=r"is 513, but .* has 512"):
            harness.compare(TRACE, target=url, against="offline", extra_engine_args={"num_gpu_blocks": 513})


def listening(pids):
    """The addresses on which these processes and their children listen."""
    script = (
        "import psutil, sys; ps = [psutil.Process(int(pid)) for pid in sys.argv[1:]]; "
        "ps += [child for p in ps for child in p.children(recursive=True)]; "
        "print(*{c.laddr.ip for p in ps for c in p.net_connections() if c.status in ('LISTEN', 'NONE')})"
    )
    command = [built_python("vllm-server") or built_python("sglang-server"), "-c", script, *map(str, pids)]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_a_pair_listens_on_loopback_passes_by_its_urls_and_is_gone_afterwards(servers, tmp_path):
    with servers.target:
        assert servers.compare("pair/source-reuses").ok
        (prefill, decode, reference), pids = servers.urls, servers.pids
        assert listening(pids) == {"127.0.0.1"}
        url = f"{decode}#prefill={prefill}&reference={reference}"
        command = [sys.executable, "-m", "pytest", "--conformance", f"--conformance-target={url}"]
        command += ["--conformance-builtin", "-k", "servers/pair and (source-reuses or cancel-at-first-token)"]
        suite = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert "2 passed" in suite.stdout, suite.stdout
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)
