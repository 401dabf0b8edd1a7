"""A `command:` target in front of a toy server, which serves one request at a time and has no cache."""

import json
import sys


def write(**line):
    print(json.dumps(line), flush=True)


spec = json.load(sys.stdin)
if spec["topology"]["kind"] != "aggregated":
    write(unsupported="the toy server has no handoff")
    sys.exit(2)

observes = {"arrived": ["input_length"], "first_token": [], "terminal": ["status", "output_length"]}
write(format="harness.events", version=1, target="toy", target_version="1.0", clock="real", observes=observes)

events, free_at = [], 0.0
for request in sorted(spec["requests"], key=lambda request: request["arrival_time_ms"]):
    name, tokens = request["id"], request["output_tokens"]
    arrival = free_at if spec.get("max_in_flight") else request["arrival_time_ms"]
    first = max(arrival, free_at) + 10
    free_at = first + 2 * tokens
    events.append({"t_ms": arrival, "kind": "arrived", "request": name, "input_length": request["input_tokens"]})
    if tokens:
        events.append({"t_ms": first, "kind": "first_token", "request": name})
    events.append(
        {"t_ms": free_at, "kind": "terminal", "request": name, "status": "completed", "output_length": tokens}
    )

for event in sorted(events, key=lambda event: event["t_ms"]):
    write(**event)
