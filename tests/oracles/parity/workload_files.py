"""Seeded random workloads in each format. A maker returns the rows of each file, and Dynamo's options."""

from dataclasses import dataclass
from itertools import count
from random import Random


@dataclass
class Dice:
    """Draws that suit one small cluster: lengths that strain its memory, and times that often tie."""

    random: Random
    longest_prompt: int
    longest_output: int
    block_size: int

    def __post_init__(self):
        self._prompts, self._fresh = [[]], count(self.pick(0, 2**63))
        self._on_grid, self._span = self.chance(50), self.pick(4, 30, 150)
        self._writes_outputs = self.chance(20)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, percent):
        return self.random.random() * 100 < percent

    def between(self, low, high):
        return self.random.randint(low, max(high, low))

    def time(self):
        return 2 * self.between(0, self._span // 2) if self._on_grid else round(self.random.uniform(0, self._span), 3)

    def output(self):
        return 0 if self.chance(5) else self.between(1, self.longest_output)

    def row(self, share=1):
        length = self.between(1, self.longest_prompt // share)
        blocks = -(-length // self.block_size)
        ids = self.pick(*self._prompts)[: self.pick(blocks, self.between(0, blocks))]
        ids += [next(self._fresh) for _ in range(blocks - len(ids))]
        self._prompts.append(ids)
        row = {"input_length": length, "output_length": self.output() // share, "hash_ids": ids}
        if self._writes_outputs and self.chance(70):
            row["output_token_ids"] = [self.pick(0, 0, 0, 1)] * row["output_length"]
        return row

    def pace(self, closed_loop=True):
        if closed_loop and self.chance(35):
            return {"replay_concurrency": self.between(1, 5)}
        return {"arrival_speedup_ratio": self.pick(1.0, 1.0, 2.0, 0.7, 3.0)}


def sessions(dice, trace_format="mooncake", share=1):
    rows, latest, origin = [], {}, dice.pick(0, 1000, -40)
    names = [f"s{number}" for number in range(dice.between(1, 6))]
    for position in range(dice.between(2, 20)):
        name = names[0] if position < 2 else dice.pick(*names, None)
        row = dice.row(share) | {"session_id": name}
        if name is None or name not in latest:
            row["timestamp"] = latest[name] = round(origin + dice.time(), 3)
        else:
            if dice.chance(50):
                row[dice.pick("delay", "delay_ms")] = dice.time()
            if dice.chance(40):
                row["timestamp"] = latest[name] = round(latest[name] + dice.time(), 3)
        rows.append(row)
    pace = dice.pace(closed_loop=origin >= 0)
    return [rows], {"trace_format": trace_format, "trace_block_size": dice.block_size} | pace


def delta(dice):
    rows, options = sessions(dice, "mooncake-delta", share=dice.pick(3, 6))
    if dice.chance(40):
        # A second session with the same rows shares its history as far as the outputs are given.
        rows[0] += [row | {"session_id": "twin"} for row in rows[0] if row["session_id"] == "s0"]
    return rows, options


def _ids(dice):
    return dice.random.sample([f"{letter}{number}" for letter in "rR" for number in range(12)], dice.between(1, 16))


def graph(dice):
    rows, origin = [], dice.pick(0, 500)
    for name in _ids(dice):
        play = f"p{dice.between(0, 2)}"
        dependencies = [
            {"request_id": row["request_id"], "delay_ms": dice.pick(0, dice.time())}
            | dice.pick(
                *[{"trigger": "completion", "relation": "join"}] * 2, {"trigger": "dispatch", "relation": "spawn"}
            )
            for row in rows
            if row["play_id"] == play and dice.chance(40)
        ]
        labels = {"request_id": name, "play_id": play, "session_id": dice.pick("a", "b"), "model": "m"}
        not_before = round(origin + dice.pick(0, dice.time()), 3)
        rows.append(dice.row() | labels | {"not_before_ms": not_before, "dependencies": dependencies})
    dice.random.shuffle(rows)
    header = {"schema": "dynamo.agentic_mooncake", "version": 2, "block_size": dice.block_size}
    header |= {"hash_id_scope": "local", "source": {"format": "random", "digest": "0"}}
    return [[header, *rows]], {"trace_format": "agentic_mooncake"} | dice.pace(closed_loop=False)


def older_graph(dice):
    rows = []
    for name in _ids(dice):
        row = dice.row() | {"request_id": name, "wait_for": [r["request_id"] for r in rows if dice.chance(15)]}
        row |= {key: dice.time() for key in ("timestamp", "delay", "tool_wait_ms") if dice.chance(60)}
        rows.append(row | ({"session_id": "main"} if dice.chance(50) else {}))
    dice.random.shuffle(rows)
    options = {"trace_format": "agentic_mooncake", "trace_block_size": dice.block_size}
    return [rows], options | dice.pace(closed_loop=False)


def applied_compute(dice):
    rows = []
    for _ in range(dice.between(1, 8)):
        turns = range(dice.between(0, 3))
        rows += [None] * dice.chance(10)
        rows.append(
            {
                "num_turns": len(turns),
                "input_prompt_length": dice.between(1, dice.longest_prompt * 2 // 3),
                "assistant_response_length": [dice.output() // 3 for _ in turns],
                "tool_call_output_length": [dice.between(0, dice.longest_prompt // 6) for _ in turns],
                "tool_call_latency": [round(dice.time() / 1000, 6) for _ in turns],
                "final_assistant_response_length": dice.output(),
            }
        )
    return [rows], {
        "trace_format": "applied_compute_agentic",
        "trace_block_size": dice.block_size,
        "replay_concurrency": dice.between(1, 5),
        "trace_shared_prefix_ratio": dice.pick(0.0, 0.25, 0.5, 0.9, 1.0),
        "trace_num_prefix_groups": dice.between(0, 3),
    }


_EPOCH = 1_780_000_000_000


def _event(kind, time, **fields):
    return {"schema": "dynamo.request.trace.v1", "event_type": kind, "event_time_unix_ms": _EPOCH + time, **fields}


def _request_end(dice, name, start, duration, **fields):
    row = dice.row()
    replay = {"input_length": row["input_length"], "input_sequence_hashes": row["hash_ids"]}
    request = {"request_id": name, "output_tokens": row["output_length"]}
    request["replay"] = replay | {"trace_block_size": dice.block_size}
    times = {"request_received_ms": _EPOCH + start, "total_time_ms": max(duration + dice.pick(0, 0.4, -0.5), 0)}
    times.pop(dice.pick(None, None, *times), None)
    return _event("request_end", start + duration, request=request | times, **fields)


def _in_files(dice, events):
    events = [{"event": event} if dice.chance(30) else event for event in events]
    dice.random.shuffle(events)
    cut = dice.between(0, len(events) - 1)
    return [[*part, _event("request_payload", 0)] for part in (events[:cut], events[cut:]) if part]


def request_trace(dice):
    events = [_request_end(dice, name, int(dice.time()), int(dice.time())) for name in _ids(dice)]
    return _in_files(dice, events), {"trace_format": "dynamo"} | dice.pace()


def agent_request_trace(dice):
    events, spans, names = [], {}, iter(dice.random.sample(range(40), 40))
    for number in range(dice.between(1, 5)):
        session, parent = f"s{number}", dice.pick(None, *spans, *spans)
        context = {"session_id": session} | ({"parent_session_id": parent} if parent else {})
        clock, spans[session] = int(dice.time()) * dice.between(1, 3), []
        for _ in range(dice.between(1, 4)):
            name, duration = f"r{next(names)}", int(dice.time()) + 1
            events.append(_request_end(dice, name, clock, duration, agent_context=context))
            spans[session].append((name, clock, clock + duration))
            clock += duration + int(dice.time())
        sources = [name for name, start, _ in spans.get(parent, ()) if start <= spans[session][0][1]]
        if sources and dice.chance(40):
            consumers = [name for name, start, _ in spans[parent] if start >= spans[session][-1][2]]
            link = {"source_request_id": dice.pick(*sources), "consumer_request_id": dice.pick(None, *consumers)}
            link |= {"child_session_id": session, "execution_mode": dice.pick("blocking", "background")}
            tool = {"tool_call_id": f"call-{number}", "tool_class": "agent", "duration_ms": 1, "claude": link}
            kind = dice.pick("tool_end", "tool_error")
            events.append(_event(kind, clock, agent_context={"session_id": parent}, tool=tool))
    return _in_files(dice, events), {"trace_format": "dynamo"} | dice.pace(closed_loop=False)


def synthetic(dice):
    options = {
        "input_tokens": dice.between(1, dice.longest_prompt),
        "output_tokens": dice.between(1, dice.longest_output),
        "request_count": dice.between(1, 12),
    } | dice.pace()
    if "replay_concurrency" not in options:
        poisson = {"request_rate": dice.pick(10.0, 77.7, 500.0), "arrival_seed": dice.pick(42, dice.between(0, 2**63))}
        options |= dice.pick({"arrival_interval_ms": float(dice.pick(30, 61, dice.time()))}, poisson)
    if dice.chance(50):
        options |= {"turns_per_session": dice.between(1, 3), "inter_turn_delay_ms": float(dice.time())}
    if dice.chance(60):
        options |= {"shared_prefix_ratio": dice.pick(0.0, 0.25, 0.5, 0.9, 1.0), "num_prefix_groups": dice.between(0, 7)}
    return [], options
