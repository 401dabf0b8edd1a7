"""The block size: how many tokens a hash id stands for.

`--trace-block-size` always decides. Without it, the size is 512, or 16 for Qwen-Bailian, if the hash ids fit that.
Otherwise it is the size at which every prompt has just the ids that it needs: the only such size, or a power of two
that fits closely. This holds for requests in a spec too. If several sizes fit, or most prompts have spare ids, the
workload is refused. So is one whose ids may cover only the full blocks of another size. Too few ids for the size are
always an error.
"""

from collections.abc import Callable, Sequence

from harness.errors import InputError, Problem
from harness.spec.replay import ReplaySpec
from harness.util.integers import cdiv
from harness.workload.formats.base import Workload
from harness.workload.request import Request

_OPTION = "--trace-block-size (`trace_block_size` in a spec)"
_MANY_ROWS = 10

_Shapes = Sequence[tuple[int, int]]
"""For each prompt, its tokens and how many hash ids it has."""
_Locate = Callable[[int, str], Problem]
"""A message about the hash ids of the request with this index."""


def given_size(spec: ReplaySpec) -> int | None:
    return spec.trace_block_size if "trace_block_size" in spec.model_fields_set else None


def infer_block_size(workload: Workload, given: int | None, usual: int, locate: _Locate) -> None:
    """Set the workload's block size, or raise InputError. Requests of length 0, not known yet, are skipped."""
    size = workload.block_size = given or usual
    named = [r for r in workload.requests if r.hash_ids is not None and r.input_length]
    if all(len(r.hash_ids or ()) == -(-r.input_length // size) for r in named):
        return
    shapes = [(r.input_length, len(r.hash_ids or ())) for r in named]
    spare = [at for at, (length, ids) in enumerate(shapes) if (ids - 1) * size >= length]
    short = [at for at, (length, ids) in enumerate(shapes) if ids * size < length]
    sizes = _fitting_sizes(shapes)
    implied = _implied_size(sizes)
    if not given and (short or sizes or _most_have_spare_ids(len(spare), shapes)):
        _refuse_full_blocks_only(shapes, implied, lambda message: locate(named[(short or spare)[0]].index, message))
    if implied and not given:
        workload.block_size = implied
        workload.notes.append(f"the ids and lengths imply a block size of {implied:,}")
    elif short:
        request = named[short[0]]
        raise InputError(locate(request.index, _too_few_ids(request, size) + (_advice(sizes) if sizes else "")))
    elif not given and (sizes or _most_have_spare_ids(len(spare), shapes)):
        message = f"{len(spare):,} of {len(shapes):,} requests have more ids than blocks of {size:,} tokens need"
        raise InputError(locate(named[spare[0]].index, message + _advice(sizes)))
    elif implied:
        message = (
            f"blocks are of {size:,} tokens, as given, so ids are left over; the ids and lengths imply {implied:,}"
        )
        workload.warnings.append(locate(named[spare[0]].index, message))


def _refuse_full_blocks_only(shapes: _Shapes, implied: int | None, locate: Callable[[str], Problem]) -> None:
    """Refuse rows that give a prompt's last, partial block no id. They can fit a larger size by chance."""
    if len(shapes) < 2 or not all(ids for _, ids in shapes):
        return
    size = 1 << max(min(length // ids for length, ids in shapes).bit_length() - 1, 0)
    fits = all(length // size == ids for length, ids in shapes)
    # Lengths that are all whole blocks of the implied size are no chance.
    if fits and max(ids for _, ids in shapes) > 1 and not (implied and all(n % implied == 0 for n, _ in shapes)):
        message = f"the ids may cover only the full blocks of {size:,} tokens: add an id for each prompt's last block"
        raise InputError(locate(f"{message}, or set {_OPTION}"))


def _too_few_ids(request: Request, size: int) -> str:
    needed, ids = cdiv(request.input_length, size), len(request.hash_ids or ())
    return f"{request.input_length:,} tokens need {needed:,} ids of {size:,} tokens each, but there are {ids:,}"


def _fitting_sizes(shapes: _Shapes) -> range:
    """Find the sizes at which every prompt has just the ids that it needs. Empty if no prompt has two ids."""
    if not all(ids for _, ids in shapes):
        return range(0)
    low = max(cdiv(length, ids) for length, ids in shapes)
    return range(low, min(((length - 1) // (ids - 1) for length, ids in shapes if ids > 1), default=0) + 1)


def _implied_size(sizes: range) -> int | None:
    """Pick the only size, or a power of two. Any two ids leave room for one of those, so it must fit closely."""
    if len(sizes) < 2:
        return sizes[0] if sizes else None
    power = 1 << (sizes.start - 1).bit_length()
    return power if power == sizes.start or (power in sizes and 4 * len(sizes) <= power) else None


def _most_have_spare_ids(spare: int, shapes: _Shapes) -> bool:
    """Allow a few spare ids. Prompts of one id fit any larger size, so they must not outvote many others."""
    return 2 * spare > (sum(ids > 1 for _, ids in shapes) if spare >= _MANY_ROWS else len(shapes))


def _advice(sizes: range) -> str:
    if not sizes:
        return f"; no block size fits every request: set {_OPTION}"
    size = _implied_size(sizes) or f"{sizes[0]} to {sizes[-1]}"
    return f"; the ids and lengths imply a block size of {size}: set {_OPTION}"
