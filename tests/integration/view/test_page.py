"""The page, in Chromium."""

import harness
from harness.events.files import read_log
from harness.events.log import EventLog
from harness.util.package_data import built_in
from tests.builders import aggregated
from tests.integration.view.support import HOSTILE, as_a_client_sees, changed, handoffs, log_of, queueing


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def tip_at(plot, position):
    # A scroll hides the tip, and its event comes a frame later.
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    plot.evaluate("() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    plot.hover(position=position)
    return set(plot.page.inner_text("#tip").splitlines())


def test_one_log(show):
    page = show(handoffs())
    assert "2 of 2 completed" in page.inner_text("#summary")
    assert texts(page, "#statistics-ttft td") == ["26.5", "33", "33", "33", "33"]
    assert texts(page, "#timeline .legend span") == ["queue", "prefill", "wait for memory", "transfer", "decode"]
    widths = page.evaluate(
        "[...document.querySelectorAll('.row:last-child rect:not(.back)')].map(bar => bar.width.baseVal.value)"
    )
    assert [round(37 * width / sum(widths), 2) for width in widths] == [9, 10, 4, 8, 6]

    # At 22 ms r0 decodes, and r1 waits for its memory.
    load, _, decode_pool = page.locator(".plot").all()
    position = {"x": 52 + (load.bounding_box()["width"] - 66) * 22 / 38, "y": 60}
    assert {"decode: 1", "wait for memory: 1", "prefill: 0"} <= tip_at(load, position)
    assert {"prompts held: 8", "capacity: 12"} <= tip_at(decode_pool, position)


def test_two_logs_open_where_diff_points(show):
    expected = handoffs()
    actual = changed(expected, "r1", "destination_reserved", missing_tokens=4)
    (finding,) = (finding for finding in harness.diff(expected, actual).findings if finding.rule == "exact")
    page = show(expected, actual)
    message = finding.message.replace("expected", "a.jsonl").replace("actual", "b.jsonl")
    assert message in texts(page, ".finding")[0]
    assert page.inner_text("#request h2") == "Request r1"
    assert texts(page, ".diverges") == [f"24.000destination_reserved {n} missing" for n in (8, 4)]
    left, right = (mark.bounding_box() for mark in page.locator(".diverges").all())
    assert left["x"] + left["width"] < right["x"]
    assert left["y"] == right["y"] < 900


def test_a_divergence_in_tokens_is_in_the_diagram(show):
    expected = queueing(tokens=True)
    events = [e | {"t_ms": 29} if (e["t_ms"], e["kind"]) == (30, "token") else e for e in expected.events]
    assert texts(show(expected, EventLog(expected.header, events)), ".diverges") == ["30.000token 1", "29.000token 1"]


def test_names_stay_text(show):
    spec = aggregated([(n, 4, 2) for n in range(len(HOSTILE))])
    for request, name in zip(spec["requests"], HOSTILE, strict=True):
        request["id"] = name
    log = log_of(spec)
    other = changed(log, HOSTILE[0], "terminal", status="failed", reason=HOSTILE[1])
    page = show(log, EventLog(other.header | {"target": HOSTILE[0]}, other.events))
    assert HOSTILE[0] in page.inner_text("#summary")
    assert HOSTILE[1] in page.inner_text("#request")
    for name in HOSTILE:
        page.fill("#query", name)
        assert page.inner_text("#request h2") == f"Request {name}"
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_many_requests_are_searched_and_walked_with_keys(show, monkeypatch):
    monkeypatch.setattr("harness.view.page._COMPRESS_FROM", 1000)
    page = show(log_of(aggregated([(20 * n, 4, 9 if n == 77 else 2) for n in range(200)])))
    assert page.get_attribute("#data", "data-encoding") == "gzip"
    assert len(texts(page, ".row")) == 20

    page.keyboard.type("/r12")
    assert page.inner_text("#matches") == "11 of 200"
    for key, chosen in (("Enter", "r12"), ("ArrowDown", "r120"), ("End", "r129")):
        page.keyboard.press(key)
        assert texts(page, ".chosen .id") == [chosen]
    page.fill("#query", "")
    page.press("#rows", "End")
    assert texts(page, ".chosen .id") == ["r199"]
    page.select_option("#order", "e2e")
    assert texts(page, ".id")[0] == "r77"

    plot = page.locator(".plot").first
    plot.drag_to(plot, source_position={"x": 600, "y": 60}, target_position={"x": 700, "y": 60})
    assert "2,000" in plot.text_content()
    assert "3,000" not in plot.text_content()
    page.keyboard.press("Escape")
    assert "3,000" in plot.text_content()


def test_what_is_not_observed_is_said(show):
    page = show(as_a_client_sees(queueing()))
    assert texts(page, "#timeline .legend span") == ["decode", "not observed"]
    assert "queue and prefill cannot be told apart" in page.inner_text("#summary")
    assert texts(page, "#load .empty") == ["KV use is not observed in this log."]
    assert "?admitted 0 reused" in texts(page, ".step")


def test_a_stall_opens_at_a_request_that_is_stuck(show):
    log = queueing()
    stall = {"t_ms": 20, "kind": "stalled", "requests": ["r1"], "reason": "it hung"}
    page = show(log, EventLog(log.header, [*(event for event in log.events if event["t_ms"] < 20), stall]))
    assert "Stalled at 20.000 ms with 1 request unfinished: it hung." in page.inner_text("#verdict")
    assert page.inner_text("#request h2") == "Request r1"
    assert "unfinished" in page.text_content(".chosen")


def test_faults_and_scaling_are_marked(show):
    names = "faults/kill-fails-others.vllm.full_prompt", "scaling/start-and-drain.vllm"
    page = show(*(read_log(built_in("golden") / f"{name}.jsonl") for name in names))
    assert {"fault", "worker_lost", "scaling", "workers"} <= set(texts(page, "#load .legend span"))


def test_an_empty_log(show):
    page = show(EventLog({"format": "harness.events", "version": 1}, []))
    assert "The log has no events." in page.inner_text("#verdict")
    assert page.inner_text("#rows") == "No request arrived."
