"""What the adapters must know of Dynamo's own mock engines, whichever rules the spec names."""

from typing import Final, NamedTuple

from harness.events.log import EventLog
from harness.spec.replay import ReplaySpec
from harness.targets.table import TargetInfo


class Quirks(NamedTuple):
    nests_arguments: bool = False
    """The engine arguments have sections, and a `timing_model`."""
    lags_kv_events: bool = False
    """The offline replay takes `kv_event_lag_ms`."""
    graphs_need_model: bool = False
    """The replay of a graph must be told a model's name, which it only reports."""
    admits_each_chunk: bool = False
    """Each chunk of a prompt counts as an admission."""
    queues_oversized_prompts: bool = False
    """An aggregated worker never rejects a prompt for being larger than its cache."""
    times_decode_on_prefill: bool = False
    """A prefill worker's pass includes a decode step."""
    prefill_gives_token: tuple[str, ...] = ()
    """The pools in which a prefill gives the first token with no decode step."""
    serves_handoffs: bool = True
    """Its processes can be disaggregated, and not only its replay."""
    deadlocks_on_handoffs: bool = False
    """A decode worker never looks past a preempted request to one that holds the blocks that it needs."""


_SINCE_1_6: Final = Quirks(
    nests_arguments=True, lags_kv_events=True, graphs_need_model=True, prefill_gives_token=("agg",)
)

QUIRKS: Final[dict[tuple[str | None, str], Quirks]] = {
    ("dynamo-1.6", "vllm"): _SINCE_1_6._replace(deadlocks_on_handoffs=True),
    ("dynamo-1.6", "trtllm"): _SINCE_1_6._replace(serves_handoffs=False),
    ("dynamo-1.6", "sglang"): _SINCE_1_6._replace(queues_oversized_prompts=True, prefill_gives_token=("agg", "decode")),
    ("dynamo-1.5", "vllm"): Quirks(deadlocks_on_handoffs=True),
    ("dynamo-1.5", "trtllm"): Quirks(),
    ("dynamo-1.5", "sglang"): Quirks(
        admits_each_chunk=True, queues_oversized_prompts=True, times_decode_on_prefill=True
    ),
}
"""By the rule set of the version that is installed, and the engine type."""


def quirks_for(info: TargetInfo, spec: ReplaySpec) -> Quirks:
    return QUIRKS[info.rules, spec.pools[0].rank.backend]


def explain_deadlock(replay: EventLog) -> str:
    """Return sentences to append to the reason of a stall, if our replay of the scenario broke a deadlock."""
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
