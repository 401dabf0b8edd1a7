"""What the parity benchmarks share: their options, and the table of outcomes that they print."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import count

CaseResult = Callable[[int], Counter[str]]
"""Runs one seed and counts what came of it, under the table's columns. It raises on a difference."""


def parser_for(description: str | None, workloads: int, *, target_python: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--workloads", type=_positive, default=workloads, help=f"compared in each cell (default: {workloads})"
    )
    parser.add_argument("--first-seed", type=int, default=0)
    if target_python:
        parser.add_argument("--target-python", help="an interpreter that has Dynamo")
    if not __debug__:
        parser.error("the comparisons are assertions, which -O turns off")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def tabulate(cells: Mapping[str, CaseResult], columns: Sequence[str], options: argparse.Namespace) -> int:
    """Print a line for each cell, once enough of its seeds are `equal` or different. Gives the exit status."""
    columns, status = (*columns, "different"), 0
    print(f"| cell | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}", flush=True)
    for name, trial in cells.items():
        seen: Counter[str] = Counter()
        for seed in count(options.first_seed):
            try:
                seen += trial(seed)
            except Exception as error:  # Dynamo's own errors have no narrower type.
                seen["different"] += 1
                status = 1
                print(f"{name}, seed {seed}: {type(error).__name__}: {error}", file=sys.stderr)
            if seen["equal"] + seen["different"] == options.workloads:
                break
        print(f"| {name} |", *(f"{seen[column]:,} |" for column in columns), flush=True)
    return status
