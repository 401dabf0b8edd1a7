import json
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from harness.events.files import read_log
from harness.events.log import EventLog
from tests.builders import POLYNOMIAL, aggregated
from tests.integration.view.support import changed, handoffs, log_of, queueing


def trace(view, *logs):
    assert view(*logs, output="trace.json").exit_code == 0
    return json.loads(Path("trace.json").read_text())["traceEvents"]


def test_a_trace_has_phases_counters_and_the_divergence(view):
    entries = trace(view, handoffs(), changed(handoffs(), "r1", "terminal", output_length=2))
    first = [entry for entry in entries if entry["pid"] == 1]
    (request,) = (entry for entry in first if entry["name"] == "r1")
    assert (request["ts"], request["dur"], request["args"]["ttft_ms"]) == (1000, 37000, 33)
    phases = [(e["name"], e["dur"]) for e in first if e.get("cat") == "phase" and e["tid"] == request["tid"]]
    assert phases == [("queue", 9e3), ("prefill", 1e4), ("wait for memory", 4e3), ("transfer", 8e3), ("decode", 6e3)]
    waiting = [(e["ts"], e["args"]["value"]) for e in first if e["name"] == "requests: wait for memory"]
    assert waiting == [(20000, 1), (24000, 0)]
    assert [(e["pid"], e["ts"]) for e in entries if e["name"].startswith("[exact]")] == [(1, 38000), (2, 38000)]


def test_requests_of_one_lane_do_not_overlap(view):
    log = log_of(aggregated([(7.3 * n, 4, 1 + n % 5) for n in range(40)], timing_model=POLYNOMIAL))
    lanes = defaultdict(list)
    for entry in trace(view, log):
        if entry.get("cat") == "request":
            lanes[entry["tid"]].append(entry)
    assert 1 < len(lanes) < sum(map(len, lanes.values())) == 40
    assert all(a["ts"] + a["dur"] < b["ts"] for lane in lanes.values() for a, b in pairwise(lane))


def test_the_same_log_gives_the_same_page(view, monkeypatch):
    monkeypatch.setattr("harness.view.page._COMPRESS_FROM", 0)
    page = view(queueing(), output="-").stdout
    monkeypatch.setattr("time.time", lambda: 1.0)
    assert page.startswith("<!doctype html>")
    assert view(queueing(), output="-").stdout == page


def test_the_level_is_that_of_diff(view):
    logs = queueing(), changed(queueing(), "r1", "terminal", t_ms=32.0001)
    assert '"rule":"exact"' in view(*logs, output="-").stdout
    assert '"rule":"causal"' not in view(*logs, output="-", flags=["--level", "causal"]).stdout
    assert "at the causal level" in view(*logs, output="-", flags=["--level", "causal"]).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "./a.jsonl"}, "one use would overwrite the other"),
        ({"flags": ["--level", "exact"]}, "needs a second log"),
        ({"flags": ["missing.jsonl"]}, "missing.jsonl: cannot read"),
        ({"output": "a.jsonl/page.html"}, "cannot write"),
    ],
)
def test_bad_input_loses_nothing(view, options, message):
    result = view(queueing(), **options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert read_log("a.jsonl") == queueing()


@pytest.mark.parametrize("output", ["page.html", "trace.json"])
def test_a_log_with_no_optional_field_is_drawn(view, output):
    bare = [{key: event[key] for key in ("t_ms", "kind", "request") if key in event} for event in handoffs().events]
    result = view(handoffs(), EventLog({"format": "harness.events", "version": 1}, bare), output=output)
    assert result.exit_code == 0
    assert "b.jsonl" in Path(output).read_text()
