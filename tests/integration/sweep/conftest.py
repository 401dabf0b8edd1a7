import pytest

from tests.integration.sweep.support import InlinePool, write_trace


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def runs(tmp_path_factory, monkeypatch):
    """The points that were run, by a pool that stays in this process."""
    calls = []

    def open_pool(jobs, cluster, files):
        folder = tmp_path_factory.mktemp("files")
        for name, content in files.items():
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
        monkeypatch.setattr("harness.tools.sweep.measuring.files_folder", lambda: folder)
        return InlinePool(calls)

    monkeypatch.setattr("harness.process.pool.open_pool", open_pool)
    return calls


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "trace.jsonl", [2000] * 24)
