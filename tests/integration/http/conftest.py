import pytest

from harness.targets.http.endpoint import KEY_VARIABLE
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
