"""A calibration, for a person and for a program."""

from collections.abc import Iterator
from typing import Any

from harness.spec.limits import UNLIMITED
from harness.tools.calibrate.run import Accuracy, Calibration
from harness.util.formatting import counted, printable, tally

_LABELS = {"ttft": "time to first token", "tpot": "time per output token", "e2e": "end to end"}
_MEANINGS = {
    "pass_ms": "for each pass",
    "prefill_token_ms": "for each prompt token computed",
    "decode_request_ms": "for each request in a pass",
    "context_token_ms": "for each token of their contexts",
    "attention_pair_ms": "for each pair of a new prompt token and an earlier one",
    "weights_ms": "to read the weights, or, if that is more,",
    "token_ms": "for each token computed with them",
}
_EXPERTS = {"expert_weights_ms": "to read all experts, of which a pass reads those that it uses"}
_PARTS = {"weights_ms": "pass_ms", "token_ms": "prefill_token_ms"}
"""Each is fitted as a part of the other."""


def as_json(calibration: Calibration) -> dict[str, Any]:
    def half(accuracy: Accuracy) -> dict[str, Any]:
        tables = {"latencies": accuracy.latencies, "phases": accuracy.phases}
        errors = {key: {name: error._asdict() for name, error in table.items()} for key, table in tables.items()}
        return {"requests": accuracy.requests, **errors}

    return {
        "format": "harness.calibration",
        "version": 1,
        "rules": _rules(calibration),
        "timing_model": calibration.fit.model.model_dump(),
        "unidentified": calibration.fit.unidentified,
        "left_out": dict(calibration.recording.left_out),
        "cutoff_ms": calibration.cutoff_ms,
        "fitted": half(calibration.fitted),
        "held_out": half(calibration.held_out),
        "warnings": calibration.warnings,
    }


def _rules(calibration: Calibration) -> str:
    return calibration.result.scenario.spec.pools[0].rank.rule_set.name


def render(calibration: Calibration) -> str:
    return "\n\n".join("\n".join(part(calibration)) for part in (_setting, _model, _errors, _split))


def _setting(calibration: Calibration) -> Iterator[str]:
    recording, fitted = calibration.recording, calibration.fitted
    lost = tally(recording.left_out)
    yield f"Recording  {recording.format}, {len(recording.requests):,} requests" + (lost and f"; left out: {lost}")
    yield "Load       " + "; ".join(filter(None, (calibration.load, calibration.result.scenario.origin)))
    for pool in calibration.result.scenario.spec.pools:
        rank, limits = pool.rank, (pool.rank.max_running, pool.rank.max_num_batched_tokens)
        requests, tokens = ("unlimited" if limit == UNLIMITED else f"{limit:,}" for limit in limits)
        if not rank.rule_set.reads("max_num_batched_tokens"):
            tokens = f"{rank.sglang.chunked_prefill_size:,}"
        workers = counted(pool.workers.initial_workers, f"{rank.backend} worker")
        ranks = f" of {pool.role.dp_size:,} data-parallel ranks, each with" if pool.role.dp_size > 1 else ","
        yield (
            f"{'Engine' if pool.name == 'agg' else pool.name.title():<11}{workers}{ranks} "
            f"{rank.num_gpu_blocks:,} blocks of {rank.block_tokens:,}, {requests} requests and {tokens} tokens a pass"
            + ("" if calibration.has_settings else " (the defaults; --extra-engine-args gives the server's)")
        )
    yield f"Rule set   {_rules(calibration)}; replay the model under the same one"
    yield (
        f"Fitted to  the {fitted.requests:,} that finished first, by {calibration.cutoff_ms / 1000:,.1f} s; "
        f"their end-to-end error is {_percent(fitted.latencies['e2e'].per_request)} per request"
    )
    yield f"Held out   the {calibration.held_out.requests:,} that finished after the median"


def _model(calibration: Calibration) -> Iterator[str]:
    model, unidentified = calibration.fit
    yield f"Timing model: roofline of {printable(model.source)}"
    for term, meaning in (_MEANINGS | (_EXPERTS if model.expert_weights_ms else {})).items():
        message = " (not identified)" if _PARTS.get(term, term) in unidentified else ""
        yield f"{term:<22} {getattr(model, term):>12.4g}   {meaning}{message}"


def _errors(calibration: Calibration) -> Iterator[str]:
    yield _line("Held out, mean ms", "recorded", "predicted", "error", "per request")
    for name, error in calibration.held_out.latencies.items():
        shares = _percent(error.error_of_mean, "+"), _percent(error.per_request)
        yield _line(_LABELS[name], f"{error.recorded_ms:,.2f}", f"{error.predicted_ms:,.2f}", *shares)


def _split(calibration: Calibration) -> Iterator[str]:
    phases = calibration.held_out.phases
    if not phases:
        yield "The recording has no first-token times, so the error cannot be split."
        return
    total = sum(error.per_request_ms for error in phases.values())
    yield _line("By phase, mean ms", "recorded", "predicted", "error", "per request", "share")
    for name, (recorded, predicted, _, apart, _) in phases.items():
        times = f"{recorded:,.2f}", f"{predicted:,.2f}", f"{predicted - recorded:+z,.2f}", f"{apart:,.2f}"
        yield _line(name.replace("_", " "), *times, f"{apart / total:.0%}" if total >= 0.005 else "-")
    if "queueing" not in phases:
        yield "The recording does not say when requests were scheduled, so queueing and prefill are one."
    elif phases["queueing"].recorded_ms > phases["prefill"].recorded_ms:
        yield "The run is saturated: its time to first token is mostly queueing, and says little about an idle server."


def _line(label: str, *cells: str) -> str:
    return f"{label:<22}" + "".join(f" {cell:>12}" for cell in cells)


def _percent(share: float | None, sign: str = "") -> str:
    return "-" if share is None else f"{share:{sign}z.1%}"
