"""A small case to vary, and targets that misbehave."""

from harness.events.log import EventLog
from harness.targets.base import TargetOptions
from harness.targets.offline import OfflineTarget

CASE = """\
description: Two requests share a prefix.
spec:
  topology: {kind: aggregated, workers: {initial_workers: 1}}
  engine:
    rank: {block_size: 4, num_gpu_blocks: 16, timing_model: {type: fixed, prefill_ms: 10, decode_ms: 2}}
  max_in_flight: 1
  trace_block_size: 4
  requests:
    - {id: cold, arrival_time_ms: 0, input_tokens: 8, output_tokens: 2, hash_ids: [1, 2]}
    - {id: warm, arrival_time_ms: 0, input_tokens: 10, output_tokens: 2, hash_ids: [1, 2, 3]}
"""
EXPECT_LINE = CASE.count("\n") + 1
REUSE = "{requests: [{id: warm, first_reuse: 8}]}"
RACY = "needs_virtual_clock: it is about batching\n"
BOTH_MODES = "axes: {timing_mode: [full_prompt, destination_missing]}\n"


def case_text(expect=REUSE, extra="", handoff=False):
    text = f"{CASE}expect: {expect}\n{extra}"
    if handoff:
        pools = "disaggregated, prefill: {initial_workers: 1}, decode"
        text = text.replace("aggregated, workers", pools)
    return text


class Altered:
    """The offline target, with `change` applied to each log."""

    def __init__(self, change):
        self.change = change

    def run(self, scenario):
        log = OfflineTarget(TargetOptions()).run(scenario)
        log = EventLog(log.header, [dict(event) for event in log.events])
        self.change(log)
        return log


def unchanged(log):
    pass


def slower(log):
    for event in log.events:
        event["t_ms"] *= 2


def real_clock(log):
    slower(log)
    log.header["clock"] = "real"


def finishes_twice(log):
    position = next(i for i, event in enumerate(log.events) if event["kind"] == "terminal")
    log.events.insert(position, log.events[position])


def hides(kind):
    def change(log):
        del log.header["observes"][kind]
        log.events[:] = [event for event in log.events if event["kind"] != kind]

    return change


def raises(error):
    def change(log):
        raise error

    return change
