import pytest

from harness.targets.http.endpoint import KEY_VARIABLE
from tests.integration.http.engines import Vllm
from tests.integration.http.server import Server


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setattr("harness.targets.http.target._VERSION_TIMEOUT_S", 60)  # A busy host must not lose the version.
    servers = []

    def start(*arguments, **options):
        servers.append(Server(*arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def start(monkeypatch):
    for name in ("", "PREFILL_", "REFERENCE_"):
        monkeypatch.delenv(f"HARNESS_{name}API_KEY", raising=False)
    monkeypatch.setattr("harness.targets.servers.leaks.GRACE_S", 0.1)
    monkeypatch.setattr("harness.targets.servers.proxy._STEADY_S", 0.1)
    monkeypatch.setattr("harness.targets.servers.run._BUSY_S", 0.01)
    servers = []

    def one(engine=Vllm, **options):
        servers.append(engine(**options))
        return servers[-1]

    yield one
    for server in servers:
        server.close()
