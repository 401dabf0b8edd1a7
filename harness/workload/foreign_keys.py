"""Keys that give away another format. To pass over them as unknown would be to misread the file."""

from collections.abc import Collection

from harness.errors import Problem, UnsupportedError

_WITH_MOONCAKE_ROWS = ("agentic_mooncake", "qwen-bailian")
"""On a row with `hash_ids`, the key of any other format is only a namesake."""


def refuse_foreign_keys(keys: Collection[str], own: Collection[str], file: str, line: int) -> None:
    from harness.workload.formats import row_keys

    for key, name in row_keys().items():
        if key in keys and key not in own and ("hash_ids" not in keys or name in _WITH_MOONCAKE_ROWS):
            if key in ("dependencies", "not_before_ms"):
                message = f"belongs to version 2 of {name}, which needs its header line and --trace-format {name}"
            elif "dependencies" in own and name == "agentic_mooncake":
                message = "belongs to the older form of agentic_mooncake, or to its header; one file has one form"
            else:
                message = f"belongs to another format; pass --trace-format {name}"
            raise UnsupportedError(Problem(message, file, line, key))
