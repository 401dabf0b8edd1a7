"""YAML 1.2, held to what JSON can say: string keys, finite numbers, no dates and no tags."""

import math
import re
import warnings
from itertools import chain, pairwise
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node, SequenceNode

from harness.errors import InputError, Problem
from harness.spec.limits import MAX_NESTING, MAX_YAML_CHARACTERS
from harness.spec.loading.json_text import HALF_A_CHARACTER, joined_surrogates
from harness.spec.messages import FieldPath, dotted

_TOO_DEEP = f"nested too deeply, or an alias contains itself; the limit is {MAX_NESTING} levels"
_TOO_LONG = f"the limit for YAML is {MAX_YAML_CHARACTERS:,} characters; put the requests in a trace, or use JSON"
_NO_COMMA = "write numbers without one, and with a point before decimals"

_MOST_BITS = 14_000
"""Python reads a longer number from hexadecimal, and then refuses to print it."""

_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = {_TAG + name for name in ("str", "timestamp", "value", "merge")}
_TYPED_TAGS = {_TAG + name for name in ("null", "bool", "int", "float")}
_COLLECTION_TAGS = {_TAG + name for name in ("seq", "map")}


def parse_yaml(text: str, file: str) -> tuple[Any, dict[FieldPath, int]]:
    """The data, and the line of every field."""
    if len(text) > MAX_YAML_CHARACTERS:
        raise InputError(Problem(f"too long: {_TOO_LONG}", file))
    yaml = YAML(typ="safe", pure=True)
    builder = _Builder(yaml, text, file)
    try:
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
            if root is None:
                return None, {}
            builder.measure(root)
            return builder.build(root, ()), builder.lines
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        message = ", ".join(part for part in (error.context, error.problem) if part)
        if error.context_mark and error.context_mark.line != mark.line:
            message += f" (it starts on line {error.context_mark.line + 1})"
        if (space := text.find("\N{NO-BREAK SPACE}")) >= 0:
            line = text.count("\n", 0, space) + 1
            message += f"; line {line} has a no-break space, which YAML does not take for a space"
        elif "cannot start any token" in message or "mapping values are not allowed" in message:
            message += "; indent with spaces, and quote text that has `: ` in it or starts with a symbol"
        raise InputError(Problem(f"not valid YAML: {message}", file, mark.line + 1)) from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise InputError(Problem(f"not valid YAML: {str(error).splitlines()[0]}", file, line)) from None
    except RecursionError:
        raise InputError(Problem(_TOO_DEEP, file)) from None


class _Builder:
    def __init__(self, yaml: YAML, text: str, file: str) -> None:
        self._yaml = yaml
        self._source = text
        self._file = file
        self.lines: dict[FieldPath, int] = {}
        self._sizes: dict[int, int] = {}

    def measure(self, node: Node) -> int:
        """About how many characters the node has with its aliases written out, found without writing them out."""
        if isinstance(node.value, str):
            return len(node.value) + 1
        if id(node) not in self._sizes:
            parts = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
            self._sizes[id(node)] = size = 2 + sum(map(self.measure, parts))
            if size > MAX_YAML_CHARACTERS:
                raise self._error(f"too long with its aliases written out: {_TOO_LONG}", node, ())
        return self._sizes[id(node)]

    def build(self, node: Node, path: FieldPath) -> Any:
        self.lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node.value, str):
            return self._scalar(node, path)
        if node.tag not in _COLLECTION_TAGS:
            raise self._error(f"the tag {node.tag} is not allowed", node, path)
        if len(path) >= MAX_NESTING:
            raise self._error(_TOO_DEEP, node, ())
        if isinstance(node, CollectionNode) and node.flow_style:
            self._refuse_stray_commas(node, path)
        if isinstance(node, SequenceNode):
            return [self.build(item, (*path, index)) for index, item in enumerate(node.value)]
        data = {}
        for name, (key, value) in self._entries(node, path).items():
            self.lines[(*path, name)] = key.start_mark.line + 1
            data[name] = self.build(value, (*path, name))
        return data

    def _refuse_stray_commas(self, node: Node, path: FieldPath) -> None:
        """Between brackets a comma ends a value, so `{n: 1,300}` has an `n` of 1 and a key `300` without a value."""
        if isinstance(node, SequenceNode):
            for before, item in pairwise(node.value):
                if self._between(before, item) == "," and re.fullmatch(r"0\d\d", str(item.value)):
                    message = f"the comma in `{before.value},{item.value}` ends an item; {_NO_COMMA}"
                    raise self._error(message, item, path)
            return
        for index, (key, value) in enumerate(node.value):
            is_blank = value.tag == _TAG + "null" and not value.value
            if not is_blank or not isinstance(key.value, str) or ":" in self._between(key, value):
                continue
            name, cut = node.value[index - 1]
            if index and ":" not in key.value and isinstance(name.value, str) and isinstance(cut.value, str):
                advice = _NO_COMMA if key.value[:1].isdigit() else "quote text that has one"
                message = f"the comma in `{cut.value}{self._between(cut, key)}{key.value}` ends the value; {advice}"
                raise self._error(message, key, (*path, name.value))
            raise self._error(f"`{key.value}` has no value; write `key: value`, with a space", key, path)

    def _between(self, first: Node, second: Node) -> str:
        return self._source[first.end_mark.index : second.start_mark.index]

    def _entries(self, node: Node, path: FieldPath) -> dict[str, tuple[Node, Node]]:
        """A mapping's own entries, over those that it merges with `<<`."""
        if not isinstance(node, MappingNode):
            raise self._error("`<<` merges only mappings", node, path)
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                for other in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._entries(other, path) | merged
            elif not isinstance(key.value, str):
                raise self._error("a key must be text", key, path)
            elif (name := self._text(key, path)) in own:
                raise self._error("this key is given twice", key, (*path, name))
            else:
                own[name] = key, value
        return merged | own

    def _text(self, node: Node, path: FieldPath) -> str:
        try:
            return joined_surrogates(node.value)
        except UnicodeError:
            raise self._error(HALF_A_CHARACTER, node, path) from None

    def _scalar(self, node: Node, path: FieldPath) -> Any:
        if node.tag in _TEXT_TAGS:
            return self._text(node, path)
        if node.tag not in _TYPED_TAGS:
            raise self._error(f"the tag {node.tag} is not allowed", node, path)
        try:
            value = self._yaml.constructor.construct_object(node)
        except (ValueError, LookupError):
            raise self._error(f"not a valid {str(node.tag).removeprefix(_TAG)}", node, path) from None
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise self._error("a number has too many digits", node, path)
        if isinstance(value, float) and not math.isfinite(value):
            raise self._error(f"must be a finite number, not {node.value}", node, path)
        return value

    def _error(self, message: str, node: Node, path: FieldPath) -> InputError:
        return InputError(Problem(message, self._file, node.start_mark.line + 1, dotted(path)))
