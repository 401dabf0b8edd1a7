"""The page agrees with the report, and shows on both sides what both logs have."""

import pytest

import harness
from harness.checks.history import History
from harness.events.files import read_log
from harness.events.log import EventLog
from harness.report.from_log import result_from_log
from harness.util.package_data import built_in
from harness.view.rows import with_loss
from harness.workload.scenario import load_scenario
from tests.builders import aggregated, disaggregated
from tests.integration.view.support import changed, handoffs, log_of, queueing, without

THREE = aggregated([(0, 8, 9), (1, 8, 20), (2, 30, 10)], max_model_len=36, num_gpu_blocks=64)


def without_reasons(log):
    return EventLog(log.header, [{k: v for k, v in event.items() if k != "reason"} for event in log.events])


def by_side(page, selector):
    sides = page.locator("#request .columns").first.locator("> div").all()
    return [side.locator(selector).all_text_contents() for side in sides]


@pytest.mark.parametrize(
    ("edit", "samples"),
    [
        (lambda log: log, 3),
        (lambda log: changed(log, "r1", "terminal", output_length=2), 2),
        (lambda log: changed(log, "r1", "terminal", status="failed"), 2),
        (lambda log: without(log, "first_token"), 3),
    ],
    ids=["cut-by-a-limit", "ended-early", "broken-off", "no-first-token"],
)
def test_the_page_has_the_latencies_of_the_report(show, edit, samples):
    log = edit(log_of(THREE))
    run = harness.Replay(result_from_log(load_scenario(THREE), log, 1.0), "other")
    assert run.summary["num_e2e_latency_samples"] == samples
    page = show(log)
    for key, name in (("ttft", "ttft_ms"), ("tpot", "tpot_ms"), ("e2e", "e2e_latency_ms")):
        shown = [float(text) for text in page.locator(f"#statistics-{key} td").all_text_contents()]
        reported = [run.summary[f"{statistic}_{name}"] for statistic in ("mean", "median", "p90", "p99", "max")]
        assert shown == pytest.approx([value for value in reported if value is not None], abs=0.005)
    rows = [[row["ttft_ms"], row["itl_ms"], row["e2e_latency_ms"]] for row in run.rows()]
    assert page.evaluate("view.runs[0].requests.map((r) => [r.ttft, r.tpot, r.e2e])") == [
        pytest.approx(r) for r in rows
    ]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"kind": "kill", "pool": "decode"}, ["decode worker 0 died"] * 2),
        ({"kind": "kill", "pool": "prefill"}, ["prefill worker 0 died"] * 2),
        ({"kind": "cancel"}, ["an injected cancel fault struck it", "the client canceled it"]),
    ],
)
def test_a_log_without_reasons_shows_what_happened_too(show, fault, words):
    log = log_of(disaggregated([(0, 8, 3)]) | {"faults": [fault | {"request": "r0", "state": "transferring"}]})
    page = show(without_reasons(log), log)
    assert by_side(page, ".alert") == [[text] for text in words]
    deaths = [diagram.text_content().count("worker_lost") for diagram in page.locator(".sequence").all()]
    assert deaths == [fault["kind"] == "kill"] * 2


@pytest.mark.parametrize("name", ["kill-fails-others", "kill-spares-others", "kill-prefill", "kill-decode"])
def test_a_death_belongs_to_the_requests_that_it_struck_or_failed(name):
    history = History(read_log(built_in("golden") / f"faults/{name}.vllm.full_prompt.jsonl"))
    for story in history.requests.values():
        kinds = [event["kind"] for event in with_loss(story, history.of("worker_lost"))]
        assert kinds.count("worker_lost") == ("fault" in kinds or not story.completed), story.id


def test_a_rule_that_both_logs_break_is_marked_in_both(show):
    broken = changed(handoffs(), "r1", "terminal", output_length=9)
    assert show(broken, broken).locator(".sequence .diverges").count() == 2


def test_a_stall_in_both_logs_is_marked_in_both(show):
    log = queueing()
    stall = {"t_ms": 20, "kind": "stalled", "requests": ["r1"], "reason": "it hung"}
    stalled = EventLog(log.header, [*(event for event in log.events if event["t_ms"] < 20), stall])
    assert show(stalled, stalled).locator("#load .legend span", has_text="no-stall").count() == 2
