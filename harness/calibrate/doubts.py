"""Reasons not to trust a fit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from harness.calibrate.judging import Judgement
from harness.errors import InputError, Problem
from harness.spec.replay import ReplaySpec
from harness.workload.measured import Measured, Recording
from harness.workload.recorded_loop import peak

_POOR_FIT = 0.05
_OTHER_PEAK = 1.2

_TO_IDENTIFY = {
    "pass_ms": "both small and large batches",
    "prefill_token_ms": "long and short prompts",
    "decode_request_ms": "batches of several sizes, of both short and long requests",
    "context_token_ms": "both short and long contexts",
}


def about_terms(unidentified: Iterable[str]) -> Iterator[str]:
    for term in unidentified:
        yield f"this run cannot identify {term}, so the value holds only for similar loads; record {_TO_IDENTIFY[term]}"


def about_settings(
    spec: ReplaySpec, recording: Recording, predicted: Mapping[str, Measured], halves: Sequence[Judgement]
) -> Iterator[str]:
    """Raises InputError if the recording shows that the settings are not the server's."""
    pool = spec.pools[-1]
    streamed = [request for request in recording.served if request.ttft_ms is not None]
    real, ours = _most_decoding(streamed), _most_decoding(predicted[request.id] for request in streamed)
    seen, held_out = (half.latencies["e2e"].per_request or 0.0 for half in halves)
    if max(real, ours) > min(real, ours) * _OTHER_PEAK + 2:
        doubt = (
            f"the recording has up to {real:,} requests decoding at once, and the replay {ours:,}: max_num_seqs, "
            f"num_gpu_blocks or the number of workers looks too {'low' if real > ours else 'high'}"
        )
        if seen > _POOR_FIT:
            advice = "Give the server's own with --extra-engine-args and --num-workers"
            raise InputError(Problem(f"{doubt}. {advice}", recording.file))
        yield doubt
    if seen > _POOR_FIT:
        yield (
            f"the model is off by {seen:.1%} even on the requests that it was fitted to. Check the engine settings, "
            f"such as max_num_batched_tokens ({pool.rank.max_num_batched_tokens:,}); or the server is not linear"
        )
    elif held_out > _POOR_FIT:
        yield (
            f"the error grows from {seen:.1%} on the fitted requests to {held_out:.1%} on the later half: "
            "the server changed, or the load reached a limit that the engine settings have wrong"
        )


def _most_decoding(requests: Iterable[Measured]) -> int:
    return peak([(request.arrival_ms + (request.ttft_ms or 0.0), request.finish_ms) for request in requests])
