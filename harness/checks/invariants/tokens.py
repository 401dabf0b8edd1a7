"""These say how many tokens a request gets, and in what order."""

from collections import Counter
from math import inf

from harness.checks.history import History
from harness.checks.invariants.rule import Violations, in_order, invariant, repeats
from harness.events.quirks import length_limit
from harness.util.formatting import counted

_LENGTHS = "lengths terminal.status terminal.output_length"


@invariant("first_token terminal.output_length")
def first_token_once(history: History) -> Violations:
    """A request has one first token if it has any output, and none otherwise."""
    yield from repeats(history, "first_token")
    for req in history.requests.values():
        end = req.first("terminal")
        if end and (end["output_length"] > 0) != ("first_token" in req.positions):
            has = "a" if "first_token" in req.positions else "no"
            yield end, f"output_length is {end['output_length']}, but there is {has} first_token"


@invariant("token.index")
def token_order(history: History) -> Violations:
    """Tokens are numbered from 0 without a gap or a repeat, and token 0 comes with `first_token`."""
    yield from in_order(history, "first_token", "token")
    for req in history.requests.values():
        tokens = [event for event in req.events if event["kind"] == "token"]
        for due, event in enumerate(tokens):
            if event["index"] != due:
                yield event, f"token {event['index']} where token {due} is due"
                break
        first = req.first("first_token")
        if history.virtual and first and tokens and tokens[0]["t_ms"] != first["t_ms"]:
            yield tokens[0], f"token 0 is at {tokens[0]['t_ms']} ms, but first_token at {first['t_ms']} ms"


@invariant("token terminal.output_length")
def token_count(history: History) -> Violations:
    """A request's `output_length` is the number of its tokens."""
    counts = Counter([event["request"] for event in history.of("token")])
    for req in history.requests.values():
        if (end := req.first("terminal")) and (count := counts[req.id]) != end["output_length"]:
            yield end, f"output_length is {end['output_length']}, but the log has {counted(count, 'token')}"


@invariant(_LENGTHS)
def output_bounded(history: History) -> Violations:
    """No request gets more tokens than it asked for, and a rejected one gets none."""
    for end in history.of("terminal"):
        _, wanted = history.lengths(history.requests[end["request"]])
        if end["status"] == "rejected" and end["output_length"]:
            yield end, f"rejected, yet with {counted(end['output_length'], 'token')}"
        elif wanted is not None and end["output_length"] > wanted:
            yield end, f"{counted(end['output_length'], 'token')}, but it asked for {wanted}"


@invariant(f"{_LENGTHS} pools.engine_type pools.max_model_len")
def output_complete(history: History) -> Violations:
    """A completed request gets all it asked for, cut only by `max_model_len` or, in TRT-LLM and SGLang, by memory."""
    pool = history.pools.get(history.last_pool)
    if pool is None:
        return
    has_limit = length_limit(pool, 0) is not None
    for req in history.requests.values():
        (prompt, due), end = history.lengths(req), req.first("terminal")
        longest = length_limit(pool, prompt or 0) if has_limit else None
        if end and req.completed and due is not None and (prompt is not None or longest is None):
            least = due
            if longest is not None and prompt is not None:
                due = min(due, max(0, longest - prompt))
                least = min(due, longest - prompt - history.server.get("reserved_tokens", 0))
            if not least <= end["output_length"] <= due:
                yield end, f"completed with {counted(end['output_length'], 'token')}, but {due} were due"


@invariant(_LENGTHS, applies=lambda history: history.virtual)
def full_output_completes(history: History) -> Violations:
    """On a virtual clock, a request that got all its tokens completes, unless a fault hit it or a worker died."""
    for end in history.of("terminal") if "worker_lost" not in history.carried else ():
        if end["status"] not in ("failed", "canceled"):
            continue
        req = history.requests[end["request"]]
        if 0 < end["output_length"] == history.lengths(req)[1] and "fault" not in req.positions:
            yield end, f"{end['status']}, although it got the {counted(end['output_length'], 'token')} it asked for"


@invariant("lengths terminal.status pools.max_model_len")
def prompt_fits(history: History) -> Violations:
    """No request completes whose prompt reaches a pool's `max_model_len` or exceeds its memory."""
    for name, pool in history.pools.items():
        longest = pool.get("num_blocks", inf) * pool.get("block_size", inf)
        if pool["max_model_len"] is not None:
            longest = min(longest, pool["max_model_len"] - 1)
        for req in history.requests.values():
            length = history.lengths(req)[0] or 0
            if length > longest and req.completed:
                yield req.first("terminal"), f"its prompt has {length} tokens, and the {name} pool takes {longest}"
