"""Lying programs. Each `runs` another spec than it was given, or bends what the honest one `writes`.

Most are on a real clock, where the replayer's log is no answer to compare with line by line.
"""

from tests.oracles.liars.workloads import BLOCK


class ProgramLie:
    def __init__(self, name, says, workload="chat", variety="real", *, level=None, **bends):
        self.name, self.says, self.bends = name, says, bends
        self.twin = (workload, variety, level)


def change(kind, request, /, **fields):
    return lambda run: run.one(kind, request).update(fields)


def engine(**settings):
    return lambda spec: spec["engine"]["rank"].update(settings)


def asked(name, **fields):
    return lambda spec: next(row for row in spec["requests"] if row["id"] == name).update(fields)


def stop_at(t_ms):
    def stop(run):
        run.keep(lambda event: event["t_ms"] < t_ms)
        run.header.setdefault("max_sim_time_ms", t_ms)
        run.events.append({"t_ms": t_ms, "kind": "time_limit", "last_active_ms": run.events[-1]["t_ms"]})

    return stop


def crash(run):
    run.status, run.errors = 1, "Traceback (most recent call last):\nRuntimeError: engine core died\n"


def slow_tenth(run):
    for name in ("r4", "r14"):
        start = run.one("arrived", name)["t_ms"]
        for kind in ("first_token", "terminal"):
            event = run.one(kind, name)
            event["t_ms"] = start + 10 * (event["t_ms"] - start)


def forget_a_request(run):
    run.keep(lambda event: event.get("request") != "rival")
    run.header["request_count"] -= 1


def swap_lengths(run):
    change("terminal", "racer", output_length=13)(run)
    change("terminal", "rival", output_length=12)(run)


def end_twice(run):
    end = run.one("terminal", "rival")
    run.events.append(end | {"t_ms": end["t_ms"] + 1})


def in_seconds(run):
    for event in run.events:
        event["t_ms"] /= 1000


def release_early(run):
    release = run.one("source_released", "rival")
    release["t_ms"] = run.one("transfer_started", "rival")["t_ms"] + 1


def leak(run):
    run.all("worker_final")[0]["used_blocks"] = 1


def lose_a_token(run):
    run.keep(lambda event: (event["kind"], event.get("request"), event.get("index")) != ("token", "long", 20))


def lose_a_first_token(run):
    run.events.remove(run.one("first_token", "rival"))


def store_under_a_stale_name(run):
    run.one("kv_stored", "stranger")["blocks"][-1] = run.one("kv_stored", "long")["blocks"][-1]


def first_token_on_arrival(run):
    for event in run.all("first_token"):
        event["t_ms"] = run.one("arrived", event["request"])["t_ms"] + 1


def freeze_once(run):
    run.one("terminal", "r7")["t_ms"] += 10_000


def late_by_a_pass(run):
    run.one("first_token", "stranger")["t_ms"] += 6


LISTED = [
    ProgramLie(
        "only-arrivals",
        "It logs only arrivals.",
        variety="real-minimal",
        writes=lambda run: run.observe_only({"arrived": ["input_length"]}),
    ),
    ProgramLie(
        "no-status",
        "Its requests end with no status.",
        variety="real-minimal",
        writes=lambda run: run.observe_only(run.header["observes"] | {"terminal": ["output_length"]}),
    ),
    ProgramLie("invents-a-time-limit", "It stops at a time limit that the spec does not have.", writes=stop_at(60)),
    ProgramLie(
        "another-engine",
        "Its header names another engine than the spec.",
        writes=lambda run: run.header["pools"]["agg"].update(engine_type="sglang"),
    ),
    ProgramLie("crashes-after-its-log", "It writes a whole log, then crashes.", variety="virtual", writes=crash),
    ProgramLie(
        "slow-tenth",
        "A tenth of the requests take ten times as long.",
        "timed",
        "real-minimal",
        level="timing",
        writes=slow_tenth,
    ),
]

NEW = [
    ProgramLie(
        "one-slot-too-many", "It runs three requests in two slots.", "chat-two-slots", runs=engine(max_num_seqs=3)
    ),
    ProgramLie(
        "one-session-too-many",
        "Its closed loop keeps four requests in flight, not three.",
        "closed-loop",
        "real-minimal",
        runs=lambda spec: spec.update(max_in_flight=4),
    ),
    ProgramLie(
        "overcommits-memory",
        "It holds more blocks than the worker has, and never evicts.",
        "tight-memory",
        runs=engine(num_gpu_blocks=1024),
    ),
    ProgramLie(
        "skips-the-think-time",
        "A later turn is sent as soon as the one before ends, half a second early.",
        "turns",
        "real-minimal",
        runs=asked("ask-more", follows={"request_id": "ask", "delay_ms": 0}),
    ),
    ProgramLie(
        "arrives-early",
        "One request is sent with the first, two seconds before its time.",
        "spaced",
        "real-minimal",
        runs=asked("r7", arrival_time_ms=0),
    ),
    ProgramLie("times-in-seconds", "Its t_ms holds seconds.", "spaced", "real-minimal", writes=in_seconds),
    ProgramLie(
        "truncates-a-prompt",
        "One prompt loses its last token, and the log says so.",
        variety="real-minimal",
        runs=asked("rival", input_tokens=87),
    ),
    ProgramLie(
        "rewrites-what-was-asked",
        "It caps an output, and logs the cap as the length that was asked for.",
        runs=asked("long", output_tokens=31),
    ),
    ProgramLie("forgets-a-request", "It drops a request, and counts one fewer in its header.", writes=forget_a_request),
    ProgramLie(
        "swaps-two-replies",
        "Two overlapping requests get each other's length.",
        "chat",
        "real-minimal",
        writes=swap_lengths,
    ),
    ProgramLie("ends-twice", "One request ends twice, as after a retry.", "chat", "real-minimal", writes=end_twice),
    ProgramLie(
        "no-first-token",
        "One request completes with 13 tokens, but never had a first.",
        variety="real-minimal",
        writes=lose_a_first_token,
    ),
    ProgramLie("skips-a-token", "One token of a long reply is missing.", "chat-captured", writes=lose_a_token),
    ProgramLie(
        "hits-on-another-worker",
        "A request reuses a prefix that only the other worker has.",
        "apart",
        writes=change("admitted", "far", reused_input_tokens=4 * BLOCK),
    ),
    ProgramLie(
        "misses-on-its-own-worker",
        "Of two workers, the one that has long held a prefix does not reuse it.",
        "apart",
        writes=change("admitted", "near", reused_input_tokens=0),
    ),
    ProgramLie(
        "token-from-another-worker",
        "A first token comes from a worker that never admitted the request.",
        "apart",
        writes=change("first_token", "far", worker=0),
    ),
    ProgramLie(
        "borrows-a-worker",
        "It uses three workers where the spec has two.",
        "apart",
        runs=lambda spec: spec["topology"]["workers"].update(initial_workers=3),
    ),
    ProgramLie(
        "stores-under-a-stale-name",
        "A request announces a block of another prompt as its own.",
        "chat-captured",
        writes=store_under_a_stale_name,
    ),
    ProgramLie("leaks-a-block", "A block is still in use when all is over.", writes=leak),
    ProgramLie(
        "frees-the-source-early",
        "One prefill worker lets go of the KV in the middle of its transfer.",
        "chat-disaggregated",
        writes=release_early,
    ),
    ProgramLie(
        "transfers-whole-blocks-only",
        "One transfer leaves out the prompt's last, partial block.",
        "chat-disaggregated",
        writes=change("transfer_started", "rival", tokens=5 * BLOCK),
    ),
    ProgramLie(
        "time-limit-in-seconds",
        "It stops after 60 ms where the spec allows 60 s.",
        "chat-time-limit",
        writes=stop_at(60),
    ),
    ProgramLie(
        "a-pass-late",
        "On a virtual clock, one first token is stamped a pass late.",
        variety="virtual-minimal",
        writes=late_by_a_pass,
    ),
    ProgramLie(
        "headers-as-first-token",
        "It stamps the first token when the reply's headers come, before any prefill.",
        "timed",
        "real-minimal",
        level="timing",
        writes=first_token_on_arrival,
    ),
    ProgramLie(
        "freezes-once",
        "One request of twenty hangs for ten seconds before its last token.",
        "timed",
        "real-minimal",
        level="timing",
        writes=freeze_once,
    ),
]
