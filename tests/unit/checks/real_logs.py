"""Small logs under the real engines' rules, written out by hand."""

from tests.unit.checks.logs import LINK, changed, dropped, handoff_log, log_of, with_header, with_pools

VLLM = {"rules": "vllm-0.36", "async_scheduling": True, "lease_ms": 30_000}
SGLANG = {"rules": "sglang-1.0", "engine_type": "sglang", "prefix_caching": False, "num_blocks": 8}


def leased(rest, *faults, **pool):
    """A request whose source holds its KV from 10 ms on."""
    start = """
        0  arrived a 3 1 []
        0  placed a prefill/0
        0  admitted a prefill/0 0
        10 source_held a prefill/0 1"""
    return handoff_log(start + _drained(rest), VLLM | pool, faults=[{"request": "a"} | fault for fault in faults])


def _drained(text):
    end = text.strip().splitlines()[-1].split()[0]
    return f"{text.rstrip()}\n{end} worker_final - prefill/0 0 []\n{end} worker_final - decode/0 0 []"


READS = """
    10 placed a decode/0
    10 destination_accepted a decode/0
    10 destination_reserved a decode/0 4
    10 transfer_started a 4 4"""
DECODES = """
    14 destination_activated a decode/0
    14 admitted a decode/0 0
    16 first_token a decode/0
    16 token a decode/0 0
    16 terminal a completed 1"""


def let_go(t_ms, how="released", outcome="success"):
    return f"\n{t_ms} source_{how} a prefill/0\n{t_ms} handoff_completed a {outcome}"


def unheard(t_ms):
    """The message of the read is lost."""
    rest = READS + "\n14 transfer_completed a\n14 fault a drop" + DECODES + let_go(t_ms)
    return leased(rest, {"kind": "drop", "message": "transfer_completed"})


def failed_read(t_ms):
    rest = "\n12 fault a fail\n12 terminal a failed 0\n12 destination_canceled a decode/0"
    return leased(READS + rest + let_go(t_ms, "canceled", "canceled"), {"kind": "fail"})


def late_proxy(t_ms):
    rest = """
        10    fault a delay
        25110 placed a decode/0
        25110 destination_accepted a decode/0
        25110 destination_reserved a decode/0 4
        25110 terminal a failed 0
        25110 destination_canceled a decode/0"""
    delay = {"kind": "delay", "message": "reserve", "delay_ms": 25_100}
    return leased(rest + let_go(t_ms, "canceled", "canceled"), delay)


def recomputed(t_ms=16, policy="recompute"):
    rest = "\n12 fault a fail" + DECODES.replace("\n    14 destination_activated a decode/0", "")
    return leased(READS + rest + let_go(t_ms, "canceled", "canceled"), {"kind": "fail"}, kv_load_failure_policy=policy)


def unanswered_abort(t_ms):
    text = f"""
        0 arrived a 3 1 []
        0 placed a decode/0
        0 destination_accepted a decode/0
        0 destination_reserved a decode/0 4
        1 fault a cancel
        1 terminal a canceled 0
        1 fault a drop
        {t_ms} destination_canceled a decode/0
        {t_ms} handoff_completed a canceled"""
    return handoff_log(_drained(text), SGLANG)


RELEASED_FIRST = leased(
    READS
    + "\n14 transfer_completed a\n14 source_released a prefill/0"
    + DECODES.replace("\n    14 admitted", "\n14 handoff_completed a success\n14 admitted")
)

DUE_TOKEN = log_of(
    """
    0  arrived a 3 14 []
    0  placed a agg/0
    0  arrived b 3 1 []
    0  placed b agg/0
    0  admitted b agg/0 0
    0  preempted b agg/0
    0  terminal a rejected 0
    12 first_token b agg/0
    12 token b agg/0 0
    12 terminal b completed 1
    12 worker_final - agg/0 0 []
    """,
    pool=VLLM,
)

# b's prompt is part-computed, and has the memory that a needs.
STARVED = log_of(
    """
    0  arrived a 4 8 [1]
    0  placed a agg/0
    0  arrived b 20 1 [2,3,4,5,6]
    0  placed b agg/0
    0  admitted a agg/0 0
    0  admitted b agg/0 0
    10 first_token a agg/0
    10 token a agg/0 0
    20 terminal a failed 1
    30 first_token b agg/0
    30 token b agg/0 0
    30 terminal b completed 1
    30 worker_final - agg/0 0 []
    """,
    pool=SGLANG,
)


def sharing(first_ms, second_ms, *, second_source=0):
    """Two transfers of 4 ms to one destination, from 10 ms and from 12 ms on."""
    steps = """
        0 arrived {r} 3 1 []
        0 placed {r} prefill/{w}
        0 admitted {r} prefill/{w} 0
        10 source_held {r} prefill/{w} 1
        10 placed {r} decode/0
        10 destination_accepted {r} decode/0
        10 destination_reserved {r} decode/0 4
        {start} transfer_started {r} 4 4
        {end} transfer_completed {r}"""
    text = steps.format(r="a", w=0, start=10, end=first_ms) + steps.format(
        r="b", w=second_source, start=12, end=second_ms
    )
    lines = sorted(text.strip().splitlines(), key=lambda line: float(line.split()[0]))
    link = LINK | {"shared_links": True}
    return handoff_log(
        "\n".join([*lines, "50 time_limit - 50"]), VLLM | {"workers": 2}, transfer=link, max_sim_time_ms=50
    )


def ended(status, prompt=3, output=1, **pool):
    text = f"0 arrived a {prompt} {output} {list(range(prompt // 4))}".replace(", ", ",")
    return log_of(f"{text}\n0 terminal a {status} 0\n0 worker_final - agg/0 0 []", pool=VLLM | pool)


def from_server(log):
    """Under Dynamo's rules, which excuse any other target its refusals."""
    asked = [{"request": "a", "input_length": 3, "output_length": 1}]
    server = {"chance_tokens": 3, "reserved_tokens": 1}
    return with_header(
        with_pools(log, rules="dynamo-1.5"), specified={"requests": asked, "scaling": False, "server": server}
    )


SOUND_REAL = {
    "released before the activation": RELEASED_FIRST,
    "held to the end of the lease": unheard(30_010),
    "told of a failed read": failed_read(12),
    "shared link": sharing(16, 18),
    "recomputed": recomputed(),
    "unanswered abort": unanswered_abort(30_001),
    "due token": DUE_TOKEN,
    "too long": ended("rejected", max_model_len=3),
    "too long for one pass": ended("rejected", max_unchunked_tokens=2),
    "refused near a server's limit": from_server(ended("rejected", max_model_len=4)),
}

BROKEN_REAL = {
    "source-hears": [leased(READS + "\n14 transfer_completed a" + DECODES + let_go(17))],
    "lease-ends": [unheard(30_011), failed_read(30_011), late_proxy(45_111)],
    "link-capacity": [sharing(14, 16), sharing(16, 17.9, second_source=1)],
    "link-used": [sharing(16, 20.1), sharing(18.1, 18)],
    "lease-kept": [changed(failed_read(12), "source_canceled", t_ms=11)],
    "destination-gives-up": [unanswered_abort(30_002)],
    "end-has-cause": [
        *(ended(status) for status in ("rejected", "failed")),
        from_server(ended("canceled", max_model_len=5)),
        ended("rejected", output=2, max_model_len=4),
        ended("failed", output=3, max_unchunked_tokens=4),
        from_server(ended("rejected", max_model_len=5)),
        with_pools(failed_read(12), kv_load_failure_policy="recompute"),
        with_pools(STARVED, num_blocks=16),
        dropped(failed_read(12), "fault"),
    ],
    "decode-needs-activation": [recomputed(policy="fail"), dropped(recomputed(), "fault")],
    "work-needs-admission": [
        with_pools(DUE_TOKEN, async_scheduling=False),
        changed(DUE_TOKEN, "terminal", "b", t_ms=13),
    ],
    "handoff-ends": [changed(RELEASED_FIRST, "handoff_completed", outcome="canceled")],
    "release-needs-activation": [changed(RELEASED_FIRST, "source_released", t_ms=13)],
}

DEFECTS = {"source-told": failed_read(30_010), "renewal-has-use": late_proxy(45_110), "holder-gives-way": STARVED}
