"""Logs of sessions and of a graph, written out by hand, and damaged ones."""

from tests.unit.checks.logs import changed, dropped, log_of, with_header

_SEEN = {"arrived": ["input_length", "requested_output_length"], "terminal": ["status", "output_length"]}


def _after(request, delay_ms, trigger="completion"):
    return {"request": request, "trigger": trigger, "delay_ms": delay_ms}


def _wait(request, *after, not_before_ms=0, **more):
    return {"request": request, "not_before_ms": not_before_ms, "after": list(after), **more}


# The session of a and b keeps the one place through its wait.
SESSIONS = log_of(
    """
    0  arrived a 4 2
    10 terminal a completed 2
    15 arrived b 9 1
    20 terminal b completed 1
    20 arrived c 4 1
    30 terminal c completed 1
    """,
    observes=_SEEN,
    max_in_flight=1,
    waits=[_wait("b", _after("a", 5), added_tokens=3)],
)

GRAPH = log_of(
    """
    0  arrived a 4 1
    3  arrived b 4 1
    10 terminal a completed 1
    12 terminal b completed 1
    14 arrived c 4 1
    20 terminal c completed 1
    25 arrived d 4 1
    30 terminal d completed 1
    """,
    observes=_SEEN,
    waits=[
        _wait("a", play="p"),
        _wait("b", _after("a", 3, "dispatch"), play="p"),
        _wait("c", _after("a", 4), _after("b", 1), play="p"),
        _wait("d", not_before_ms=25, play="p"),
    ],
)


def without(log, request):
    return dropped(dropped(log, "arrived", request), "terminal", request)


def ending(log, request, status):
    return changed(log, "terminal", request, status=status, output_length=0)


SOUND_WAITS = {"sessions": SESSIONS, "graph": GRAPH}
BROKEN_WAITS = {
    "waits-kept": [
        changed(SESSIONS, "arrived", "b", t_ms=14.0),
        changed(GRAPH, "arrived", "b", t_ms=2.0),
        changed(GRAPH, "arrived", "c", t_ms=13.0),
        changed(GRAPH, "arrived", "d", t_ms=24.0),
        with_header(dropped(SESSIONS, "terminal", "a"), clock="real"),
    ],
    "released-when-due": [changed(SESSIONS, "arrived", "b", t_ms=16.0), changed(GRAPH, "arrived", "c", t_ms=15.0)],
    "failure-stops-the-rest": [
        ending(SESSIONS, "a", "failed"),
        ending(GRAPH, "c", "rejected"),
        with_header(ending(GRAPH, "a", "rejected"), clock="real"),
    ],
    "prompt-extends": [changed(SESSIONS, "arrived", "b", input_length=7)],
}
