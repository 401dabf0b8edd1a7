"""When each request is known to have had one of its worker's slots."""

from array import array
from collections import defaultdict

from harness.checks.history import History, RequestHistory, Worker
from harness.events.log import Event

RunningTimes = tuple[Worker, "array[float]"]
"""The starts and ends of some of a worker's intervals, in turn."""


def running_intervals(history: History, req: RequestHistory) -> list[tuple[Event, float]]:
    """Each admission, with the time until which the request is known to have kept its slot.

    An admission that nothing follows up proves nothing: a chunk may hold no slot after its pass, and the target
    may not show preemptions.
    """
    intervals: list[tuple[Event, float]] = []
    admission: Event | None = None
    last: Event | None = None
    on_source = False
    for event in req.events:
        kind: str = event["kind"]
        if kind == "admitted":
            if admission and last:
                intervals.append((admission, last["t_ms"]))
            admission, last, on_source = event, None, event["pool"] == "prefill"
        elif admission is None:
            continue
        elif kind == "preempted":
            if not history.quirks(admission["pool"]).chunks_hold_no_slot:
                last = event
        elif on_source:
            if kind == "source_held":
                last = event
        elif kind in ("token", "first_token") or event.get("status") == "completed":
            last = event
    if admission and last:
        intervals.append((admission, last["t_ms"]))
    return intervals


def running_times(history: History) -> list[RunningTimes]:
    times: dict[Worker, list[float]] = defaultdict(list)
    for req in history.requests.values():
        for admission, until_ms in running_intervals(history, req):
            times[admission["pool"], admission["worker"]] += [admission["t_ms"], until_ms]
    return [(worker, array("d", its_own)) for worker, its_own in times.items()]
