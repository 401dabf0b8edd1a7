"""Logs to draw."""

import harness
from harness.checks.history import History
from harness.events.log import EventLog, observed
from harness.view.figures import summary
from harness.view.phases import Phases
from harness.view.rows import Rows
from tests.builders import aggregated, disaggregated
from tests.unit.checks.logs import restrict

HOSTILE = ["</script><script>window.ran=1</script>", '<img src=x onerror="window.ran=1">', "<!--", "$data", "__proto__"]


def log_of(spec, **capture):
    return harness.replay(spec | {"capture": capture}).log


def handoffs(**settings):
    """The decode worker has room for one request, so r1 waits there for r0."""
    return log_of(disaggregated([(0, 8, 3), (1, 8, 3)], decode={"num_gpu_blocks": 3}, **settings))


def queueing(**capture):
    return log_of(aggregated([(0, 8, 3), (1, 8, 3)], max_num_seqs=1), **capture)


def without(log, *kinds):
    return restrict(log, {kind: fields for kind, fields in observed(log).items() if kind not in kinds})


def as_a_client_sees(log):
    """As a URL target reports it: an admission, known only from the reply, has the time of the arrival."""
    seen = {"arrived": {"input_length"}, "admitted": {"reused_input_tokens"}, "first_token": (), "terminal": {"status"}}
    log = restrict(log, {kind: frozenset(fields) for kind, fields in seen.items()})
    arrivals = {event["request"]: event["t_ms"] for event in log.events if event["kind"] == "arrived"}
    events = [e | {"t_ms": arrivals[e["request"]]} if e["kind"] == "admitted" else e for e in log.events]
    return EventLog(log.header | {"clock": "real"}, sorted(events, key=lambda event: event["t_ms"]))


def changed(log, request, kind, **fields):
    events = [e | fields if (e.get("request"), e["kind"]) == (request, kind) else e for e in log.events]
    return EventLog(log.header, events)


def spans(log, request):
    history = History(log)
    return Phases(history).of(history.requests[request])


def page_summary(log):
    history = History(log)
    rows = Rows(history, [])
    for req in history.requests.values():
        rows.of(req)
    return dict(summary(history, rows.totals))
