"""The choices through which Hypothesis shrinks a generated spec.

A spec comes from a seed, which cannot shrink. So each request, number, fault and setting of it gets a *dial*: one
choice from 0 to 255, of which only the lowest values simplify it. While generating, nearly all dials leave the spec
as it is; while shrinking, Hypothesis turns each as far down as the failure allows. The dials depend on the seed alone,
so that turning one moves no other.
"""

from itertools import compress
from math import inf
from random import Random
from typing import Any, Final

from harness.spec.capabilities import Limits
from harness.spec.messages import FieldPath
from harness.testing.editing import DROP, Json, changed, fields, ranks, trimmed, value_at, with_requests
from harness.testing.generating import DRAWN
from harness.testing.narrowing import least_blocks

_TOP: Final = 255
_RUNGS: Final = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)

# Keys that go together, and the plain value that they take wherever they stand.
_PLAIN: Final[list[tuple[tuple[str, ...], object]]] = [
    (("placement",), DROP),
    (("scaling", "startup_delay_ms"), DROP),
    (("play_id", "dependencies"), DROP),
    (("sla",), DROP),
    (("arrival_speedup_ratio",), DROP),
    (("speedup_ratio", "decode_speedup_ratio"), DROP),
    (("handoff_session_timeout_ms",), DROP),
    (("max_model_len",), DROP),
    (("enable_prefix_caching",), False),
    (("enable_chunked_prefill",), True),
    (("max_num_batched_tokens",), 8192),
    (("max_num_seqs",), 256),
    *((keys, plain) for feature, (keys, _, plain) in DRAWN.items() if feature != "empty outputs"),
]
_OF_A_REQUEST: Final = ("hash_ids", "follows", "dependencies")
_IN_TOKENS: Final = ("block_size", "trace_block_size", "input_tokens", "output_tokens", "chunked_prefill_size")
_LEAST: Final = {
    "arrival_time_ms": 0, "input_tokens": 1, "output_tokens": 1, "delay_ms": 0, "max_num_seqs": 1, "max_in_flight": 1,
    "initial_workers": 1,
}  # fmt: skip

_Changes = list[tuple[FieldPath, Any]]


class _Dials:
    def __init__(self, random: Random) -> None:
        self._random = random

    def is_off(self) -> bool:
        return not self._random.randint(0, _TOP)

    def lowered(self, value: Any, least: int, unit: int = 1) -> Any:
        """Lengths matter most beside the ends of blocks, so those are rungs too."""
        rungs = sorted(rung for rung in {*_RUNGS, unit + 1, 2 * unit + 1, 4 * unit} if least <= rung < value)
        setting = self._random.randint(0, _TOP)
        return rungs[setting] if setting < len(rungs) else value


def simplified(spec: Json, random: Random, limits: Limits) -> Json:
    """Return the spec as the dials set it. A pool in which each request fitted alone stays such a one."""
    dials, rows = _Dials(random), spec["requests"]
    roomy = [path for path, rank in ranks(spec) if rank["num_gpu_blocks"] >= least_blocks(spec, path, rank)]
    # The dials that take away most come first, as Hypothesis turns them in order.
    ids = [row["id"] for row in rows[: dials.lowered(len(rows), 1)]]
    kept = [row["id"] for row in rows if not dials.is_off() and row["id"] in ids] or ids[:1]
    block_size = limits.nearest("block_size", dials.lowered(ranks(spec)[0][1]["block_size"], 2))
    spec = _scaled(spec, block_size)
    places = [path for path, _ in fields(spec) if "metadata" not in path[:-1]]
    faults = [not dials.is_off() for _ in spec.get("faults", ())]
    plain: _Changes = []
    for keys, value in _PLAIN:
        if (paths := [path for path in places if path[-1] in keys]) and dials.is_off():
            plain += [(path, value) for path in paths]
    memory = {path: dials.lowered(value_at(spec, path)["num_gpu_blocks"], 1) for path in roomy}
    lower: _Changes = []
    for key, least in _LEAST.items():
        # One dial lowers them together, as one alone often cannot go down.
        most, paths = (
            dials.lowered(inf, least, block_size),
            [path for path in places if path[-1] == key and value_at(spec, path)],
        )
        lower += [(path, min(most, dials.lowered(value_at(spec, path), least, block_size))) for path in paths]
    plain += [(path, DROP) for path in places if path[-1] in _OF_A_REQUEST and dials.is_off()]
    spec = changed(spec, [*lower, *plain])
    spec = trimmed(with_requests(spec | {"faults": list(compress(spec.get("faults", ()), faults))}, kept))
    # At its lowest, the memory follows the requests down, so they can shrink without ending the pressure on it.
    blocks = {path: max(count, least_blocks(spec, path, value_at(spec, path))) for path, count in memory.items()}
    return changed(spec, [((*path, "num_gpu_blocks"), count) for path, count in blocks.items()])


def _scaled(spec: Json, block_size: int) -> Json:
    """Make the blocks smaller, and what is counted in tokens with them."""
    before = ranks(spec)[0][1]["block_size"]
    budgets = [path for path, rank in ranks(spec) if rank.get("enable_chunked_prefill")]
    paths = [path for path, _ in fields(spec) if path[-1] in _IN_TOKENS]
    paths += [(*path, "max_num_batched_tokens") for path in budgets]
    return changed(spec, [(path, -(-value_at(spec, path) * block_size // before)) for path in paths])
