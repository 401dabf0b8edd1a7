"""What a workload needs of the rest of its spec, and the limits on its times and lengths."""

from collections.abc import Sequence

from harness.spec.limits import MAX_TIME_MS, MAX_TOKENS
from harness.spec.replay import ReplaySpec
from harness.spec.wording import Faults
from harness.workload.request import Request


def unsupported_combinations(spec: ReplaySpec, requests: Sequence[Request]) -> Faults:
    disaggregated = len(spec.pools) > 1
    if requests and requests[0].play_id:
        if disaggregated:
            yield ("topology",), "a graph of requests runs only on aggregated workers"
        if spec.max_in_flight:
            yield ("max_in_flight",), "cannot limit a graph of requests, which its dependencies release"
    elif disaggregated and any(request.follows and request.follows.extends_prompt for request in requests):
        yield ("topology",), "turns that extend a prompt (mooncake-delta) run only on aggregated workers"


def first_beyond_limits(spec: ReplaySpec, requests: Sequence[Request]) -> tuple[int, str, str] | None:
    """The index of the first request that is too late or too long, its field in a spec, and what to say."""
    latest = float("inf") if spec.max_in_flight else MAX_TIME_MS
    beyond = f"past the limit of {MAX_TIME_MS:.3g} ms"
    grown: dict[int, int] = {}
    for request in requests:
        if not request.arrival_ms <= latest:
            message = f"request {request.id} would arrive at {request.arrival_ms:.3g} ms, {beyond}"
            return request.index, "arrival_time_ms", message
        if not (request.follows or request.dependencies):
            continue
        wait = request.follows.delay_ms if request.follows else max(d.delay_ms for d in request.dependencies)
        if wait > MAX_TIME_MS:
            key = "follows" if request.follows else "dependencies"
            return request.index, key, f"request {request.id} would wait {wait:.3g} ms, {beyond}"
        if request.follows and request.follows.extends_prompt:
            before = requests[request.follows.turn]
            length = grown.get(before.index, before.input_length) + before.output_length + request.input_length
            if length > MAX_TOKENS:
                message = f"the prompt of {request.id} would grow to {length:,} tokens; the limit is {MAX_TOKENS:,}"
                return request.index, "input_tokens", message
            grown[request.index] = length
    return None
