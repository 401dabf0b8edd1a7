"""pydantic's errors, reworded for the author of a document."""

import re
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from harness.spec.keys import keys_at
from harness.spec.wording import MOST_PROBLEMS, FieldPath, closest, did_you_mean, shown

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text (in quotes, if it looks like a number)",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
    "model_attributes_type": "an object",
    "greater_than": "above {gt:,}",
    "greater_than_equal": "at least {ge:,}",
    "less_than": "below {lt:,}",
    "less_than_equal": "at most {le:,}",
}

# What vLLM calls the keys that have another name here. No search for a misspelling would find them.
VLLM_NAMES = {
    "tensor_parallel_size": "aic_tp_size",
    "data_parallel_size": "dp_size",
    "gpu_memory_utilization": "num_gpu_blocks",
}


def explain(error: ValidationError, model: type[BaseModel], data: Any) -> list[tuple[FieldPath, str]]:
    """One message for each field at fault."""
    faults: dict[FieldPath, str] = {}
    for details in error.errors(include_url=False):
        path, message = _field_path(details, data), details["msg"]
        # Suggestions are slow to find, and later faults are only counted.
        if len(faults) < MOST_PROBLEMS:
            path, message = _reword(details, path, model)
        faults.setdefault(path, message)
    return list(faults.items())


def _field_path(details: ErrorDetails, data: Any) -> FieldPath:
    """pydantic's location, less the labels that it adds for the branches of a union."""
    path: list[str | int] = []
    for depth, part in enumerate(details["loc"], 1):
        is_step = part in data if isinstance(data, dict) else isinstance(data, list) and isinstance(part, int)
        if is_step:
            path.append(part)
            data = data[part]
        elif details["type"] == "missing" and depth == len(details["loc"]):
            path.append(part)
    return tuple(path)


def _reword(details: ErrorDetails, path: FieldPath, model: type[BaseModel]) -> tuple[FieldPath, str]:
    kind, value, context = details["type"], details["input"], details.get("ctx", {})
    if kind == "extra_forbidden":
        return path, "unknown key" + _suggestion(model, path)
    if kind.startswith("union_tag"):
        if not isinstance(value, dict):
            return path, f"must be an object, not {shown(value)}"
        tag = context["discriminator"].strip("'")
        path = (*path, tag)
        if tag in value:
            return path, _one_of(context.get("expected_tags", ""), value[tag])
    if kind in ("missing", "union_tag_not_found"):
        strangers = set(map(str, value)) - keys_at(model, path[:-1]) if isinstance(value, dict) else set()
        typo = closest(path[-1], sorted(strangers))
        return path, "required, but missing" + (f"; is `{typo}` a misspelling of it?" if typo else "")
    if kind == "literal_error":
        return path, _one_of(context["expected"], value)
    if kind in _EXPECTED:
        return path, f"must be {_EXPECTED[kind].format(**context).removesuffix('.0')}, not {shown(value)}"
    message = details["msg"].removeprefix("Value error, ")
    return path, message[:1].lower() + message[1:]


def _one_of(expected: str, value: object) -> str:
    choices = re.findall("'([^']*)'", expected)
    return f"must be {' or '.join(choices) or expected}, not {shown(value)}{did_you_mean(value, choices)}"


def _suggestion(model: type[BaseModel], path: FieldPath) -> str:
    parent, key = path[:-1], path[-1]
    keys = sorted(keys_at(model, parent))
    if key in keys:  # Another branch of a union has it.
        return " for this `kind`" if "kind" in keys else " here"
    if (ours := VLLM_NAMES.get(str(key))) in keys:
        return f"; did you mean `{ours}`?"
    home = next((name for name in keys if key in keys_at(model, (*parent, name))), None)
    return f"; it belongs under `{home}`" if home else did_you_mean(key, keys)
