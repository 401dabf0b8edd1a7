"""What it costs to take ten minutes from a long trace: python -m benchmarks.traces [ROWS].

It writes an Azure and a Mooncake trace of ROWS rows (default: a million), 45 to a second as in Azure's week of
conversations. Each figure is of one whole `harness validate`.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.logs import measure

ROWS_A_SECOND = 45
WINDOW_S = 600


def azure(rows: int) -> Iterator[str]:
    yield "TIMESTAMP,ContextTokens,GeneratedTokens"
    start = datetime(2024, 5, 12, tzinfo=UTC)
    for number in range(rows):
        yield f"{start + timedelta(seconds=number / ROWS_A_SECOND)},{1000 + number % 999},{1 + number % 299}"


def mooncake(rows: int) -> Iterator[str]:
    for number in range(rows):
        lengths = {"input_length": 8192, "output_length": 1 + number % 299}
        ids = list(range(16 * number, 16 * number + 16))
        yield json.dumps({"timestamp": number * 1000 // ROWS_A_SECOND, **lengths, "hash_ids": ids})


def main(rows: int = 1_000_000) -> None:
    for lines in (azure, mooncake):
        with tempfile.TemporaryDirectory() as scratch:
            trace = Path(scratch, "trace")
            with trace.open("w") as stream:
                stream.writelines(line + "\n" for line in lines(rows))
            print(f"{lines.__name__}, {rows:,} rows, {trace.stat().st_size / 1e6:.0f} MB")
            window = ("validate", trace, "--trace-duration-seconds", WINDOW_S)
            measure("the first ten minutes", *window)
            measure("the last ten minutes", *window, "--trace-start-seconds", max(rows // ROWS_A_SECOND - WINDOW_S, 0))
            measure("--max-requests, as many", "validate", trace, "--max-requests", WINDOW_S * ROWS_A_SECOND)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
