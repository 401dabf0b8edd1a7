"""Why Dynamo stops where our replay goes on."""

from harness.events.log import EventLog


def explain_deadlock(replay: EventLog) -> str:
    """Sentences to append to the reason of a stall. Empty unless our replay of the scenario broke a deadlock."""
    event = next((event for event in replay.events if event["kind"] == "unblocked" and event["holder"]), None)
    if event is None:
        return ""
    blocked, holder = event["request"], event["holder"]
    since = " from its handoff" if event["pool"] == "decode" else ""
    return (
        f". Our replay meets a deadlock on {event['pool']} worker {event['worker']}: request {blocked} is first in "
        f"line and needs more KV blocks, which request {holder} holds{since}. The scheduler keeps trying "
        f"{blocked}, and never runs {holder}, whose end would free them. Each fits alone, and both finish if a request "
        "that already holds its blocks may go first"
    )
