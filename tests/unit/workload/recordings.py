"""Benchmark results with invented values, made from requests given as (start, first token, end) in ms and lengths."""

from typing import NamedTuple

EPOCH_S = 1_780_000_000


class Served(NamedTuple):
    start: float
    first: float
    end: float
    prompt: int = 100
    output: int = 5
    cached: int = 0
    session: str | None = None


def served(rows):
    keys = ("arrival_time_ms", "first_token_ms", "last_token_ms", "input_length", "output_length")
    return [Served(*(row[key] for key in keys)) for row in sorted(rows, key=lambda row: row["uuid"])]


def aiperf(requests, counts=("input_sequence_length", "output_sequence_length")):
    return [
        {
            "metadata": {"request_start_ns": EPOCH_S * 10**9 + round(r.start * 1e6), "x_correlation_id": r.session},
            "metrics": {
                **{key: {"value": n} for key, n in zip(counts, (r.prompt, r.output), strict=True)},
                "usage_prompt_cache_read_tokens": {"value": r.cached},
                "time_to_first_token": {"value": r.first - r.start, "unit": "ms"},
                "request_latency": {"value": r.end - r.start, "unit": "ms"},
            },
        }
        for r in requests
    ]


def lists(requests, **more):
    return {
        "completed": len(requests),
        "duration": max(r.end for r in requests) / 1000,
        "input_lens": [r.prompt for r in requests],
        "output_lens": [r.output for r in requests],
        "ttfts": [(r.first - r.start) / 1000 for r in requests],
        "itls": [[(r.end - r.first) / 1000] for r in requests],
        "errors": [""] * len(requests),
        **more,
    }


def sglang(requests, **more):
    about = {"dataset_name": "random", "request_rate": float("inf"), "max_concurrency": None, "server_info": None}
    return lists(requests, **about | more)


def guidellm(requests, strategy, start_s=EPOCH_S, **more):
    """A benchmark as version 0.4 and later write it."""
    stats = [
        {
            "request_id": f"id-{n}",
            "info": {"timings": {"last_token_iteration": start_s + r.end / 1000}},
            "request_start_time": start_s + r.start / 1000,
            "request_end_time": start_s + r.end / 1000 + 0.0002,
            "time_to_first_token_ms": r.first - r.start,
            "prompt_tokens": r.prompt,
            "output_tokens": r.output,
            "cached_tokens": r.cached or None,
        }
        for n, r in enumerate(requests)
    ]
    listed = {"successful": stats, "errored": [], "incomplete": [], "total": None}
    return {"config": {"strategy": strategy, "requests": {"data": ["x"]}}, "requests": listed, **more}
