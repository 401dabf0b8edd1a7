"""The quick share of `python -m benchmarks.fuzz`."""

import signal

import pytest

from harness.spec.loading import documents
from tests.integration.robustness import fuzzing
from tests.integration.robustness.fuzzing import READERS, is_taken
from tests.unit.calibrate.support import needs_scipy

SEEDS = {"frames": 500, "trace": 80, "recording": 8, "case": 20, "known": 10}


@pytest.mark.parametrize("reader", [pytest.param(r, marks=[needs_scipy] if r == "recording" else []) for r in READERS])
def test_a_damaged_file_is_taken_or_refused_with_no_traceback_and_no_hang(reader, tmp_path):
    outcomes = {is_taken(reader, seed, tmp_path) for seed in range(SEEDS.get(reader, 40))}
    # If all were refused, the cause might be the command and not the damage.
    assert outcomes == {True, False}


def spins(*_):
    while True:
        pass


@pytest.mark.parametrize(
    ("reader", "limit", "found"),
    [
        (lambda *_: {}["key"], None, "KeyError"),
        (spins, "MOST_CPU_SECONDS", "HangError"),
        (lambda *_: signal.pause(), "MOST_SECONDS", "HangError"),
    ],
    ids=["traceback", "spin", "wait"],
)
def test_a_faulty_reader_is_caught(reader, limit, found, monkeypatch, tmp_path):
    is_taken("policy", 0, tmp_path)  # So that no timer interrupts an import.
    monkeypatch.setattr(documents, "read_text", reader)
    if limit:
        monkeypatch.setattr(fuzzing, limit, 0.05)
    with pytest.raises(AssertionError, match=f"policy, seed 0: {found}"):
        is_taken("policy", 0, tmp_path)
