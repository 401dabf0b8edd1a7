"""The five or six numbers that a fit searches, and the roofline that they stand for.

The first four are shares: at 1, a term alone makes a typical pass as long as a recorded token took. The fifth is how
much of a pass's constant is the reading of weights, which a large pass hides. The sixth is attention, relative to the
time of a token. A run that is too short to show it has no sixth, and keeps the usual ratio. With those two at 0, the
model is linear.
"""

from collections.abc import Sequence
from statistics import fmean, median
from typing import TYPE_CHECKING, Final

import numpy as np

from harness.engine.pricing import make_timing
from harness.engine.roofline import attention_pairs
from harness.spec.engine import RankConfig, RooflineTiming
from harness.spec.hardware import Gpu, ModelShape
from harness.spec.replay import PoolSpec
from harness.spec.sizing import default_deployment, deployment_of
from harness.workload.formats.measured import RecordedRequest

if TYPE_CHECKING:
    from harness.engine.timing import Floats

SHARES: Final = 4
_READING, ATTENTION = 4, 5
TERMS: Final = {
    "pass_ms": 0,
    "prefill_token_ms": 1,
    "decode_request_ms": 2,
    "context_token_ms": 3,
    "attention_pair_ms": ATTENTION,
}
"""The numbers that a report names, and their places."""
USUAL_ATTENTION: Final = 0.5

_PULL: Final = np.array((0.7, 0.0, 1.5, 0.7, 0.7, 1.0))
"""A cache that is always full holds the context constant, and chance would then decide how three terms share a pass."""
_KNOWN: Final = np.array((0.0, 1.0, 0.0, 0.5, 0.0, 1.0))
"""A named model and GPU pull these in proportion to their size, however small their share of this run is."""
_LEAST_ATTENTION: Final = 0.03
"""Of the prefill time. With less, attention would take up other errors, and long prompts would multiply them."""


class Terms:
    def __init__(self, pool: PoolSpec, seen: Sequence[RecordedRequest], source: str) -> None:
        model, gpu = pool.role.model, pool.role.gpu
        named = deployment_of(pool, model, gpu) if isinstance(model, ModelShape) and isinstance(gpu, Gpu) else None
        self._prior = prior = (named or default_deployment(pool)).roofline()
        self._source = source

        gaps = [(r.e2e_ms - (r.ttft_ms or 0)) / (r.output_length - 1) for r in seen if r.output_length > 1]
        gap_ms = max(median(gaps or [r.e2e_ms for r in seen]), 1e-3)
        span_ms = max(max(r.finish_ms for r in seen), gap_ms) * pool.workers.initial_workers * pool.role.dp_size
        batch = max(sum(r.output_length for r in seen) * gap_ms / span_ms, 1.0)
        prompt, output = fmean(r.input_length for r in seen), fmean(r.output_length for r in seen)
        context = batch * (prompt + output / 2)
        self._units = gap_ms / np.array([1.0, prompt, batch, context])

        self._reading_ms = prior.weights_ms + prior.expert_weights_ms * (1 - (1 - prior.expert_share) ** batch)
        constant_ms, self._token_ms = prior.pass_ms + self._reading_ms, prior.prefill_token_ms + prior.token_ms
        shares = (constant_ms, self._token_ms, prior.decode_request_ms, prior.context_token_ms) / self._units
        pairs = fmean(attention_pairs(min(r.reused_tokens, r.input_length - 1), r.input_length) for r in seen)
        shows_attention = prior.attention_pair_ms * pairs >= _LEAST_ATTENTION * self._token_ms * prompt
        others = [self._reading_ms / constant_ms] + [USUAL_ATTENTION] * shows_attention
        self.unfitted: Floats = np.append(shares, others)

        # Between two tokens there is a decode step, and a part of the other requests' prefills.
        usual_gap_ms = make_timing(RankConfig(timing_model=prior)).decode(round(context), round(batch))
        usual_gap_ms += self._token_ms * prompt * (batch - 1) / output * (pool.name == "agg")
        self.start: Floats = np.append(shares * gap_ms / usual_gap_ms, others)
        """The unfitted roofline, made as slow as the recording."""
        size = len(self.start)
        self.pull: Floats = np.maximum(2 * _PULL[:size], _KNOWN[:size] / self.start) if named else _PULL[:size]

    def model(self, point: "Floats") -> RooflineTiming:
        prior = self._prior
        constant_ms, token_ms, request_ms, context_ms = point[:SHARES] * self._units
        reading_ms = constant_ms * min(point[_READING], 1.0)
        reading, computing = reading_ms / self._reading_ms, token_ms / self._token_ms
        overlap = min(point[_READING] / self.unfitted[_READING], 1.0)
        attention = point[ATTENTION] / USUAL_ATTENTION if len(point) > ATTENTION else 1.0
        terms = {
            "pass_ms": constant_ms - reading_ms,
            "prefill_token_ms": computing * (prior.prefill_token_ms + prior.token_ms * (1 - overlap)),
            "decode_request_ms": request_ms,
            "context_token_ms": context_ms,
            "attention_pair_ms": computing * prior.attention_pair_ms * attention,
            "weights_ms": reading * prior.weights_ms,
            "token_ms": computing * prior.token_ms * overlap,
            "expert_weights_ms": reading * prior.expert_weights_ms,
        }
        rounded = {term: float(f"{value:.6g}") for term, value in terms.items()}
        return RooflineTiming.model_validate(prior.model_dump() | rounded | {"source": self._source})
