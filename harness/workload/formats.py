"""Telling a spec from a trace, and one trace format from another."""

import re
from collections.abc import Collection

from harness.errors import InputError, Problem, UnsupportedError

_FIRST_LINE = re.compile(r"^[ \t]*([^\s#].*)", re.MULTILINE)
_SPEC_KEY = re.compile(r'"(topology|engine|requests|trace|spec)"\s*:')
_ROW_KEY = re.compile(r'"(timestamp|created_time|(in|out)put_(length|tokens)|hash_ids)"\s*:')
_TABLE_HEADER = re.compile(r"[^:{\[]+([,;\t][^:]+){2,}")

_OTHER_FORMATS = ("mooncake_delta", "agentic_mooncake", "applied_compute_agentic", "dynamo")
_FORMAT_OF_KEY = {
    "wait_for": "agentic_mooncake",
    "tool_wait_ms": "agentic_mooncake",
    "dependencies": "agentic_mooncake",
    "parent_chat_id": "Qwen-Bailian",
    "not_before_ms": "agentic_mooncake",
}
_FORMAT_OF_KEY_WITHOUT_HASH_IDS = {
    "num_turns": "applied_compute_agentic",
    "event_type": "dynamo",
    "event": "dynamo",
    "hash_id_scope": "agentic_mooncake",
    "metrics": "AIPerf export",
    "input_lens": "vllm bench",
}


def is_trace(text: str, file: str) -> bool:
    """Judge by the first line: a trace's is a whole row, and a spec's is YAML, an open brace or the whole spec."""
    first = _FIRST_LINE.search(text)
    if first is None:
        raise InputError(Problem("the file is empty", file))
    line = first[1].rstrip()
    if line.startswith("{"):
        if re.match(r'\{\s*"format"\s*:', line) and '"version"' in line:
            raise InputError(Problem("this is an event log, not a spec or a trace; `harness check` reads it", file))
        if _SPEC_KEY.search(line) and not (_ROW_KEY.search(line) and text[first.end() :].lstrip().startswith("{")):
            return False
        return bool(_ROW_KEY.search(line)) or (line.startswith('{"') and line.endswith("}"))
    if _TABLE_HEADER.fullmatch(line) and not file.endswith((".yaml", ".yml")):
        raise _unsupported("CSV", file)
    if line.startswith("[") and _ROW_KEY.search(text):
        raise InputError(Problem("a trace has one JSON object to a line, not a list; `jq -c '.[]'` converts it", file))
    return file.removesuffix(".gz").endswith((".jsonl", ".ndjson"))


def refuse_named_format(name: object, where: str | None) -> None:
    if isinstance(name, str) and name.replace("-", "_") in _OTHER_FORMATS:
        raise _unsupported(name, where)


def refuse_foreign_keys(keys: Collection[str], file: str, line: int) -> None:
    """Some formats are Mooncake rows with more keys; to ignore those keys would be to misread the file."""
    signs = _FORMAT_OF_KEY if "hash_ids" in keys else _FORMAT_OF_KEY | _FORMAT_OF_KEY_WITHOUT_HASH_IDS
    for key, name in signs.items():
        if key in keys:
            raise _unsupported(name, file, line, key)


def _unsupported(name: str, file: str | None, line: int | None = None, field: str | None = None) -> UnsupportedError:
    return UnsupportedError(Problem(f"the {name} trace format is not supported; only mooncake is", file, line, field))
