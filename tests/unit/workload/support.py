import json
from pathlib import Path

SAMPLES = Path(__file__).with_name("samples")
FLAGS_OF = {
    "mooncake-delta": {"trace_format": "mooncake-delta"},
    "applied-compute-agentic": {"replay_concurrency": 2},
}
DISAGGREGATED = {"prefill_engine_args": {}, "decode_engine_args": {}}


def sample(name):
    return SAMPLES / f"{name}.jsonl"


def sample_rows(name):
    return [json.loads(line) for line in sample(name).read_text().splitlines()]


def written(folder, rows, name="t.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def edited(name, line, path, value):
    """A sample's rows with one value replaced or, if it is `...`, removed. `path` has dots between its keys."""
    rows = sample_rows(name)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    holder = rows[line - 1]
    for key in parents:
        holder = holder[key]
    if value is ...:
        del holder[last]
    else:
        holder[last] = value
    return rows
