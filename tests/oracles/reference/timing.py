"""How long the two parts of a pass take."""

from fractions import Fraction


def prefill_ms(rank, tokens):
    model = rank.timing
    if model.type == "fixed":
        raw = model.prefill_ms
    elif model.type == "profile":
        raw = max(interpolate(model.prefill_isl, model.prefill_ttft_ms, tokens), 0)
    else:
        raw = (4.209989e-07 * (tokens * tokens) + 1.518344e-02 * tokens) + 16.50142
    return duration(raw, rank.speedup_ratio)


def decode_ms(rank, lengths):
    model, total = rank.timing, sum(lengths)
    if model.type == "fixed":
        raw = model.decode_ms
    elif model.type == "profile":
        columns = zip(*model.decode_itl, strict=True)
        at_total = [interpolate(model.decode_active_kv_tokens, column, total) for column in columns]
        raw = max(interpolate(model.decode_context_length, at_total, total // len(lengths)), 1)
    else:
        used = min(total / (rank.num_gpu_blocks * rank.block_tokens), 1)
        raw = max((-25.74 * (used * used) + 54.01 * used) + 5.74, 1)
    return duration(raw, rank.speedup_ratio * rank.decode_speedup_ratio)


def interpolate(xs, ys, x):
    i = max((i for i in range(len(xs) - 1) if xs[i] <= x), default=0)
    return (ys[i + 1] - ys[i]) / (xs[i + 1] - xs[i]) * (x - xs[i]) + ys[i]


def duration(raw_ms, ratio):
    nanoseconds = to_nanoseconds(raw_ms / 1000)
    if ratio > 0:
        nanoseconds = to_nanoseconds(to_seconds(nanoseconds) / ratio)
    return to_seconds(nanoseconds) * 1000


def to_nanoseconds(seconds):
    return round(Fraction(seconds) * 10**9)


def to_seconds(nanoseconds):
    return float(nanoseconds // 10**9) + float(nanoseconds % 10**9) / 1e9
