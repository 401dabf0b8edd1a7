"""Logs under the real engines' rules, in the page, the trace and the summary."""

import json

import pytest
from click.testing import CliRunner

from harness.checks.history import History
from harness.cli import cli
from harness.util.package_data import built_in
from harness.view import memory
from harness.view.phases import DECODE, MEMORY, PREFILL, TRANSFER, Phases
from tests.unit.checks.logs import log_of
from tests.unit.checks.real_logs import VLLM, failed_read, recomputed, sharing, unanswered_abort

WAITS_WITH_A_TOKEN = """
    0  arrived a 3 2 []
    0  admitted a agg/0 0
    2  preempted a agg/0
    12 first_token a agg/0
    20 admitted a agg/0 0
    30 terminal a completed 2
"""


@pytest.mark.parametrize(
    ("log", "spans"),
    [
        (log_of(WAITS_WITH_A_TOKEN, pool=VLLM), [(PREFILL, 0, 2), (MEMORY, 2, 20), (DECODE, 20, 30)]),
        (recomputed(), [(PREFILL, 0, 10), (TRANSFER, 10, 14), (PREFILL, 14, 16)]),
        (sharing(16, 18), [(PREFILL, 0, 10), (TRANSFER, 10, 16)]),
    ],
    ids=["a due token", "recomputed", "a shared link"],
)
def test_phases(log, spans):
    history = History(log)
    assert Phases(history).of(history.requests["a"])[: len(spans)] == spans


def test_memory_is_held_until_each_side_lets_go():
    def held(log):
        return [hold[:3] for hold in memory.holds(History(log).requests["a"], 99_000)]

    assert held(failed_read(30_010)) == [("decode", 10, 12), ("prefill", 0, 30_010)]
    assert held(unanswered_abort(30_001)) == [("decode", 0, 30_001)]


def test_the_page_and_the_trace_name_a_known_defect(show, view, tmp_path):
    page = show(failed_read(30_010))
    assert page.inner_text("#verdict h2 b") == "Only known defects"
    assert "A known defect of vllm-0.36: prefill worker 0 kept its blocks" in page.inner_text(".finding")
    assert "source_canceled" in page.text_content(".step.diverges")
    view(failed_read(30_010), output="trace.json")
    entries = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [entry["ts"] for entry in entries if entry["name"].startswith("[source-told]")] == [30_010_000]


def test_a_replay_warns_of_a_known_defect_and_succeeds():
    case = built_in("fixtures") / "defects" / "vllm-failed-read-holds-source.case.yaml"
    result = CliRunner().invoke(cli, ["replay", str(case)], catch_exceptions=False)
    assert result.exit_code == 0
    assert "warning: Known defect of vllm-0.36 [source-told], request a: " in result.stderr
