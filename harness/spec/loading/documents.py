"""YAML and JSON documents that know the line of each field, and their validation against a model."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from harness.errors import InputError, Problem
from harness.spec.base import UPGRADE
from harness.spec.loading.json_text import as_strict_json, json_lines, parse_json
from harness.spec.loading.keys import keys_at, respell
from harness.spec.messages import MOST_PROBLEMS, FieldPath, dotted, shown
from harness.spec.not_modelled import why_refused
from harness.util.spelling import closest, did_you_mean
from harness.util.text import STDIN, StrPath, display_name, read_text, suffix_of

# pydantic's errors, reworded for the author of a document.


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
VLLM_NAMES = {"data_parallel_size": "dp_size"}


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
        return path, why_refused(path[-1]) or "unknown key" + _suggestion(model, path)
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


M = TypeVar("M", bound=BaseModel)

_FENCE = re.compile(r"^```.*", re.MULTILINE)
_OPENING_FENCE = re.compile(r"\s*```")
_JSON_START = re.compile(r"\s*([{\[]|//)")
_SURE_JSON_START = re.compile(r'\s*(\{\s*"|//)')


@dataclass(eq=False)
class Document:
    """Plain data and where it came from. `Document(data)` wraps data that is in no file."""

    data: Any
    file: str | None = None
    find_lines: Callable[[], Mapping[FieldPath, int]] = dict

    @cached_property
    def _lines(self) -> Mapping[FieldPath, int]:
        return self.find_lines()

    def line_of(self, path: Sequence[str | int]) -> int | None:
        """The line of a field or, if it is absent, of the nearest thing that should hold it."""
        prefixes = (tuple(path[:length]) for length in range(len(path), -1, -1))
        return next((self._lines[prefix] for prefix in prefixes if prefix in self._lines), None)

    def problem(self, path: Sequence[str | int], message: str) -> Problem:
        return Problem(message, self.file, self.line_of(path), dotted(path) or None)

    @property
    def folder(self) -> Path:
        return Path() if self.file is None or self.file == STDIN else Path(self.file).parent

    def resolve(self, field: Sequence[str | int], path: str) -> Path:
        """The file that a field names, relative to the document's folder. Only a command line may name a pipe."""
        found = self.folder / path
        if os.path.exists(found) and not os.path.isfile(found):
            kind = "a folder" if os.path.isdir(found) else "a device or a pipe"
            raise InputError(self.problem(field, f"{found} is {kind}, not a file"))
        # To a reader, a bare `-` would be standard input.
        return found.absolute() if str(found) == "-" else found


def read_document(path: StrPath, model: type[BaseModel] | None = None) -> Document:
    """Read a YAML 1.2 or JSON file. `-` is standard input. The keys of `model` may be in any letter case."""
    return parse_document(read_text(path), display_name(path), model)


def parse_document(text: str, file: str, model: type[BaseModel] | None = None) -> Document:
    written = _parse(_FENCE.sub("", text) if _OPENING_FENCE.match(text) else text, file)
    if written.data is None:
        raise InputError(Problem("the file is empty", file))
    if model is None or not (keys := respell(written.data, model)):
        return written

    def moved(path: FieldPath) -> FieldPath:
        return tuple(keys.get(path[:length], part) for length, part in enumerate(path, 1))

    return Document(written.data, file, lambda: {moved(path): line for path, line in written.find_lines().items()})


def _parse(text: str, file: str) -> Document:
    suffix = suffix_of(file)
    if _JSON_START.match(text) or (suffix == "json" and text.strip()):
        try:
            return _parse_as_json(text, file)
        except InputError as error:
            # YAML's flow style starts with a bracket too.
            is_json = suffix == "json" or _SURE_JSON_START.match(text)
            if error.problems[0].field or (is_json and suffix not in ("yaml", "yml")):
                raise
    from harness.spec.loading.yaml_text import parse_yaml

    data, lines = parse_yaml(text, file)
    return Document(data, file, lambda: lines)


def _parse_as_json(text: str, file: str) -> Document:
    try:
        data = parse_json(text, file)
    except InputError:
        text = as_strict_json(text)
        data = parse_json(text, file)
    return Document(data, file, lambda: json_lines(text))


def validate(model: type[M], document: Document, at: Sequence[str | int] = ()) -> M:
    """Validate the part of `document` that is at the path `at`."""
    data = document.data
    for depth, part in enumerate(at, 1):
        try:
            data = data[part]
        except (LookupError, TypeError):
            raise InputError(document.problem(at[:depth], "required, but missing")) from None
    try:
        return model.model_validate(data)
    except ValidationError as error:
        faults = explain(error, model, data)
    # The rest of a later version means nothing to us.
    faults = [fault for fault in faults if fault[1].endswith(UPGRADE)] or faults
    raise InputError(*locate([((*at, *path), message) for path, message in faults], document))


def locate(faults: Sequence[tuple[FieldPath, str]], document: Document) -> list[Problem]:
    """Give each fault its place. A fault that every request repeats must not flood the terminal."""
    problems = [document.problem(path, message) for path, message in faults[:MOST_PROBLEMS]]
    if len(faults) > MOST_PROBLEMS:
        problems.append(Problem(f"and {len(faults) - MOST_PROBLEMS:,} more", document.file))
    return problems
