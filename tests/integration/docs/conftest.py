import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.integration.docs.commands import ROOT
from tests.integration.http.conftest import serve  # noqa: F401
from tests.integration.plugin.conftest import project  # noqa: F401
from tests.integration.sweep.conftest import runs  # noqa: F401

# The first three share a prefix.
TRACE = "".join(
    json.dumps({"timestamp": 100 * i, "input_length": 150, "output_length": 4, "hash_ids": [hash_id]}) + "\n"
    for i, hash_id in enumerate([1, 1, 1, 2])
)


@pytest.fixture
def reader(project, runs, monkeypatch):  # noqa: F811
    """A folder with the examples, and a small stand-in for each file that the manual leaves to its reader."""
    shutil.copytree(ROOT / "examples", project.root / "examples")
    for name in ("trace", "conversation", "probe"):
        project.write(f"{name}.jsonl", TRACE)
    spec = "topology: {kind: aggregated, workers: {initial_workers: 1}}\ntrace: {path: trace.jsonl}\n"
    project.write("spec.yaml", spec)
    adapter = (ROOT / "examples/adapter.py").read_text(encoding="utf-8")
    project.write("my-simulator", f"#!/usr/bin/env python\n{adapter}").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(project.root / ".cache"))
    return project
