"""Transfers that share links."""

from fractions import Fraction
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.handoff.links import Links
from harness.replayer.agenda import Agenda
from tests.builders import column, disaggregated
from tests.oracles.parity.support import seeded

# Start, source, destination, work, and how long until it is given up.
TRANSFERS = st.lists(
    st.tuples(
        st.integers(0, 30), st.integers(0, 2), st.integers(0, 2), st.integers(1, 20), st.sampled_from([2.37, 1e6])
    ),
    min_size=1,
    max_size=12,
)


def run(transfers):
    """Return when each transfer that was not given up ends."""
    agenda, ends, now = Agenda(), {}, 0.0
    links = Links(agenda.add, agenda.withdraw)
    for key, (start, source, destination, work, patience) in enumerate(transfers):
        on_end = partial(lambda key: ends.setdefault(key, now), key)
        agenda.add(start, partial(links.start, key, source, destination, work, start, on_end))
        agenda.add(start + patience, partial(links.stop, key, start + patience))
    while (now := agenda.next_ms) < float("inf"):
        agenda.run_due(now)
    return ends


def literal(transfers):
    """Raise all rates together until each transfer has a full link, in exact arithmetic, from change to change."""
    left = {key: Fraction(transfer[3]) for key, transfer in enumerate(transfers)}
    changes = sorted({Fraction(t) for start, *_, patience in transfers for t in (start, start + patience)})
    now, ends = changes[0], {}
    while later := [time for time in changes if time > now]:
        active = [key for key in left if transfers[key][0] <= now < transfers[key][0] + transfers[key][4]]
        links = [[key for key in active if transfers[key][side] == worker] for side in (1, 2) for worker in range(3)]
        rates, rising = dict.fromkeys(active, Fraction(0)), set(active)
        while rising:
            step = min((1 - sum(map(rates.get, link))) / len(rising & {*link}) for link in links if rising & {*link})
            rates = {key: rate + step * (key in rising) for key, rate in rates.items()}
            rising -= {key for link in links if sum(map(rates.get, link)) == 1 for key in link}
        elapsed = min([later[0] - now, *(left[key] / rates[key] for key in active)])
        now += elapsed
        for key in active:
            left[key] -= elapsed * rates[key]
            if not left[key]:
                ends[key] = float(now)
                del left[key]
    return ends


@seeded(200)
@given(TRANSFERS)
def test_bandwidth_is_shared_max_min_fairly(transfers):
    assert run(transfers) == pytest.approx(literal(transfers), rel=1e-9)


@seeded(200)
@given(TRANSFERS)
def test_no_link_carries_more_than_its_bandwidth(transfers):
    ends = run(transfers)
    for side in (1, 2):
        for worker in range(3):
            spans = [(t[0], ends[key], t[3]) for key, t in enumerate(transfers) if key in ends and t[side] == worker]
            for first, _, _ in spans:
                for _, last, _ in spans:
                    carried = sum(work for start, end, work in spans if first <= start and end <= last)
                    assert carried <= max(last - first, 0) + 1e-9


def test_a_transfer_alone_on_its_links_keeps_its_time_to_the_bit():
    assert run([(0.1, 0, 0, 0.7, 9), (0.3, 1, 1, 0.2, 9)]) == {0: 0.1 + 0.7, 1: 0.3 + 0.2}


@pytest.mark.parametrize(
    ("rules", "engine", "workers", "duration_ms"),
    [
        ("vllm-0.36", "vllm", (1, 1), 32),
        ("vllm-0.36", "vllm", (2, 1), 32),
        ("vllm-0.36", "vllm", (2, 2), 16),
        ("sglang-1.0", "sglang", (1, 2), 32),
        ("dynamo-1.5", "sglang", (1, 2), 4),
    ],
)
def test_real_rules_share_links_and_dynamos_do_not(rules, engine, workers, duration_ms):
    spec = disaggregated([(0, 4, 2)] * 8, workers=workers, backend=engine, rules=rules, num_gpu_blocks=4096)
    assert column(spec, "transfer_duration_ms") == [duration_ms] * 8
