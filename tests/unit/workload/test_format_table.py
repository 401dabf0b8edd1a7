"""The table of trace formats, and what a new row gets without further code."""

import sys
from types import SimpleNamespace

import pytest

from harness.spec import trace_formats
from harness.spec.trace_formats import FORMATS, TraceFormat
from harness.spec.workload import Trace
from harness.workload.formats.base import Reader, Workload
from harness.workload.formats.detection import reader_of
from harness.workload.parsing.json_rows import documents
from harness.workload.request import Follows, Request
from harness.workload.scenario import load_scenario
from tests.unit.spec.support import refusal
from tests.unit.workload.support import written


@pytest.mark.parametrize("known", FORMATS.values(), ids=FORMATS)
def test_a_row_agrees_with_its_reader_and_the_spec(known):
    assert bool(reader_of(known).runs) == bool(known.recording)
    assert set(known.options) <= Trace.model_fields.keys()
    assert all(trace_formats.BY_KEY[key] is known for key in known.keys)
    assert all(Trace(path="t", format=name).format == name for name in (known.name, *known.aliases))


def read_turns(files, trace, spec):
    """The least that a reader can do: it knows nothing of windows, limits or empty files."""
    requests = []
    for _, document in documents(files[0]):
        for turn in range(document.data["turns"]):
            index = len(requests)
            request = Request(index, f"r{index}", 0.0 if turn else document.data["at_ms"], 10, 2)
            request.follows = Follows(index - 1, 5.0) if turn else None
            requests.append(request)
    return Workload(requests)


@pytest.fixture
def new_format(monkeypatch):
    row = TraceFormat("turns", "turns:READER", "Sessions", keys=("turns",), has_hash_ids=True)
    monkeypatch.setitem(FORMATS, row.name, row)
    monkeypatch.setitem(sys.modules, row.module, SimpleNamespace(READER=Reader(read_turns)))


@pytest.mark.usefixtures("new_format")
class TestANewFormat:
    def test_is_detected_even_with_hash_ids(self, tmp_path):
        path = written(tmp_path, [{"at_ms": 0, "turns": 1, "hash_ids": [1]}])
        assert load_scenario(path).origin.startswith("turns trace")

    def test_is_listed_for_unknown_json(self, tmp_path):
        assert str(refusal(written(tmp_path, [{"level": "info"}]))).endswith(", turns")

    def test_gets_a_window_that_keeps_sessions_whole(self, tmp_path):
        path = written(tmp_path, [{"at_ms": at, "turns": 2} for at in (0, 2000, 2500, 9000)])
        requests = load_scenario(path, trace_start_seconds=1, trace_duration_seconds=5).requests
        assert [(r.id, r.arrival_ms, r.follows and r.follows.turn) for r in requests] == [
            ("r2", 0, None),
            ("r3", 0, 0),
            ("r4", 500, None),
            ("r5", 0, 2),
        ]

    @pytest.mark.parametrize("flags", [{}, {"trace_start_seconds": 1}])
    def test_is_refused_without_requests(self, tmp_path, flags):
        assert "no rows" in str(refusal(written(tmp_path, [{"at_ms": 0, "turns": 0}]), **flags))
