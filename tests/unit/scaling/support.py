from tests.builders import POLYNOMIAL, aggregated


def scripted(spec, *steps, delay_ms=0.0):
    """A step is (time, decode target) or (time, decode target, prefill target)."""
    steps = [dict(zip(("at_ms", "target_decode", "target_prefill"), step, strict=False)) for step in steps]
    topology = {
        key: value if key == "kind" else value | {"startup_delay_ms": delay_ms}
        for key, value in spec["topology"].items()
    }
    return spec | {"topology": topology, "adapters": {"scaling": {"provider": "scripted", "config": {"steps": steps}}}}


class Answers:
    """A policy that gives these answers in turn, and keeps what it is shown."""

    def __init__(self, first_ms, *answers):
        self.first_ms, self.answers, self.seen = first_ms, answers, []

    def initial_tick_ms(self):
        return self.first_ms

    def on_tick(self, snapshot):
        self.seen.append(snapshot)
        return self.answers[len(self.seen) - 1]


def answer(target=None, next_ms=None):
    return {"target_prefill": None, "target_decode": target, "next_tick_ms": next_ms}


_ROWS = [(0, 8, 3), (0, 9, 10), (45, 10, 4), (70, 11, 1)]
EXAMPLE = scripted(
    aggregated(_ROWS, workers=2, num_gpu_blocks=16384, timing_model=POLYNOMIAL), (10, 4), (20, 3), (50, 1), delay_ms=25
)
"""Its times were measured on Dynamo 1.5.1."""
