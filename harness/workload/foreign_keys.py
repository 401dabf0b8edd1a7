"""Keys that give away another format. To pass over them as unknown would be to misread the file."""

from collections.abc import Collection

from harness.errors import Problem, UnsupportedError

_FORMAT_OF_KEY = {
    "wait_for": "agentic_mooncake",
    "tool_wait_ms": "agentic_mooncake",
    "dependencies": "agentic_mooncake",
    "parent_chat_id": "qwen-bailian",
    "not_before_ms": "agentic_mooncake",
}
_FORMAT_OF_KEY_WITHOUT_HASH_IDS = {
    "num_turns": "applied_compute_agentic",
    "event_type": "dynamo",
    "event": "dynamo",
    "hash_id_scope": "agentic_mooncake",
    "metrics": "aiperf",
    "input_lens": "vllm-bench",
}


def refuse_foreign_keys(keys: Collection[str], own: Collection[str], file: str, line: int) -> None:
    signs = _FORMAT_OF_KEY if "hash_ids" in keys else _FORMAT_OF_KEY | _FORMAT_OF_KEY_WITHOUT_HASH_IDS
    for key, name in signs.items():
        if key in keys and key not in own:
            if key in ("dependencies", "not_before_ms"):
                message = f"belongs to version 2 of {name}, which needs its header line and --trace-format {name}"
            elif "dependencies" in own and name == "agentic_mooncake":
                message = "belongs to the older form of agentic_mooncake, or to its header; one file has one form"
            else:
                message = f"belongs to another format; pass --trace-format {name}"
            raise UnsupportedError(Problem(message, file, line, key))
