"""What `--target` was given, as far as it can be told without loading any target, and which of it may be secret."""

import json
import os
import re
import shlex
from base64 import b64encode
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any
from urllib.parse import quote, unquote

COMMAND, KEEP_ALIVE, PYTHON = "command:", "keep-alive:", "python:"
PROGRAMS = (COMMAND, KEEP_ALIVE)
"""The prefixes that a command line follows."""
HIDDEN = "..."
"""Stands for a value. It needs no quotes in a shell, and is no wildcard in a pattern."""

_URL_SETTINGS = re.compile("#(model|tokens|seed|prefill|reference|disposable)=.*")

_OPTION = re.compile("--[a-z][a-z0-9_.-]*|-[A-Za-z]|--?")
# The padding of base64 makes no assignment.
_ASSIGNMENT = re.compile(r"(--[a-z][a-z0-9_.-]*|[A-Za-z_]\w*)=([^=].*)", re.DOTALL)
_LAUNCHER = re.compile(r"(.*/)?(env|node|perl|ruby|(ba|da|z)?sh|python[\d.]*)")
_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".ts", ".rb", ".pl", ".jar")

_SECRET_NAME = re.compile("key(?![a-z])|token(?![a-z])|secret|passw|pass(?![a-z])|credential|bearer", re.IGNORECASE)
_PROSE = re.compile("[A-Z]?[a-z]{1,15}|([A-Z][a-z]+)+")
# Shorter values turn up in any text by chance.
_SHORTEST, _SHORTEST_NAMED, _SHORTEST_INHERITED = 6, 3, 8


def is_url(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def target_label(target: str) -> str:
    """What all output calls the target. A URL loses its credentials and query, a program its arguments' values."""
    if target.startswith(PROGRAMS):
        return f"{target.partition(':')[0]}:{shlex.join(_shown(command_words(target)))}"
    scheme, slashes, rest = target.partition("://")
    if not (slashes and scheme.isalpha()):
        return target
    # A model's name may hold an `@`, and a password that was not escaped may hold anything.
    settings = _URL_SETTINGS.search(rest)
    address = rest[: settings.start()] if settings else rest
    address = re.sub(r"^([^/?@]*/[^?@]*)\?.*", r"\1", address, flags=re.DOTALL).rpartition("@")[2].partition("?")[0]
    # The URL of a second server may have neither, but is shown before that is checked.
    shown = re.sub(r"://.*@", "://", re.sub(r"(://[^?]*)\?[^@]*$", r"\1", settings[0])) if settings else ""
    return f"{scheme}://{address}{shown}"


def target_labels(targets: Iterable[str]) -> dict[str, str]:
    """The label of each target. Those that differ only in what is hidden are numbered: a hash could be reversed."""
    labels = {target: target_label(target) for target in targets}
    alike = list(labels.values())
    return {
        target: label if alike.count(label) == 1 else f"{label} #{number}"
        for number, (target, label) in enumerate(labels.items(), start=1)
    }


def command_words(target: str) -> list[str]:
    """The program and the arguments of a target that is a command line, and none for any other."""
    if not target.startswith(PROGRAMS):
        return []
    try:
        return shlex.split(target.partition(":")[2])
    except ValueError:
        return target.partition(":")[2].split()[:1]  # The target refuses it, by this name.


def _shown(words: list[str]) -> Iterator[str]:
    """The program, the script or module that it is to run, and the names of options and variables."""
    program_due, script_seen = True, False
    for before, word in pairwise(["", *words]):
        if assignment := _ASSIGNMENT.fullmatch(word):
            yield f"{assignment[1]}={HIDDEN}"
        elif _OPTION.fullmatch(word):
            program_due &= word == "-m"
            yield word
        elif word.startswith("-") or (_OPTION.fullmatch(before) and _names_secret(before)):
            program_due = False
            yield HIDDEN
        elif program_due or (not script_seen and _is_runnable(word)):
            program_due, script_seen = bool(_LAUNCHER.fullmatch(word)), word.endswith(_SCRIPTS)
            # Quotes in the wrong place make one word of a whole command line.
            yield word if os.path.exists(word) else re.sub(r"\s.*", f" {HIDDEN}", word, flags=re.DOTALL)
        else:
            yield HIDDEN


def _is_runnable(word: str) -> bool:
    is_path = re.fullmatch(r"[\w./~-]+", word) or os.path.exists(word)
    return bool(is_path and (word.endswith(_SCRIPTS) or _LAUNCHER.fullmatch(word) or word == "run"))


def scrub(text: str, target: str = "") -> str:
    """Text from a program or a server, less what it repeats of the target's hidden values or the environment's keys."""
    values = {*_command_values(command_words(target)), *_url_values(target), *_inherited_values()}
    forms = {form for v in values for form in (v, json.dumps(v)[1:-1], repr(v)[1:-1], quote(os.fsencode(v), safe=""))}
    for form in sorted(forms, key=lambda form: (-len(form), form)):
        whole_word = len(form) < _SHORTEST
        text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", HIDDEN, text) if whole_word else text.replace(form, HIDDEN)
    return text


def scrubbed(value: Any, target: str) -> Any:
    """`scrub` for each string in a JSON value."""
    if isinstance(value, dict):
        return {scrub(key, target): scrubbed(inner, target) for key, inner in value.items()}
    if isinstance(value, list):
        return [scrubbed(inner, target) for inner in value]
    return scrub(value, target) if isinstance(value, str) else value


def _command_values(words: list[str]) -> Iterator[str]:
    for (before, word), shown in zip(pairwise(["", *words]), _shown(words), strict=True):
        if word != shown:
            yield from _values(before, word)
            # A script for `sh -c`, a header, JSON or a URL holds values of its own, among words that errors need.
            for name, part in pairwise(["", *re.findall(r"[^\s'\"=:;,&|<>(){}\[\]?@]+", word)]):
                if not _OPTION.fullmatch(part) and (_names_secret(name) or not _PROSE.fullmatch(part)):
                    yield from _values(name, part)


def _names_secret(word: str) -> bool:
    return bool(_SECRET_NAME.search(word)) and not word.startswith(("/", "."))


def _values(name: str, word: str) -> Iterator[str]:
    if assignment := _ASSIGNMENT.fullmatch(word):
        name, word = assignment.groups()
    elif re.match("-[A-Za-z].", word):
        yield from _values("", word[2:])  # As in `-pVALUE`.
    # A traceback is of no use without its files.
    if len(word) >= (_SHORTEST_NAMED if _names_secret(name) else _SHORTEST) and not os.path.exists(word):
        yield word


def _url_values(target: str) -> Iterator[str]:
    if is_url(target):
        address = _URL_SETTINGS.sub("", target.partition("://")[2])
        credentials, _, place = address.rpartition("@")
        user, _, password = credentials.partition(":")
        values = [password or user, *(item.split("=", 1)[-1] for item in place.partition("?")[2].split("&"))]
        yield from (form for value in values for form in (value, unquote(value)) if len(form) >= _SHORTEST_NAMED)
        if credentials:
            yield b64encode(os.fsencode(f"{unquote(user)}:{unquote(password)}")).decode()


def _inherited_values() -> Iterator[str]:
    for name, value in os.environ.items():
        shortest = _SHORTEST_NAMED if re.fullmatch(r"HARNESS_\w*API_KEY", name) else _SHORTEST_INHERITED
        if _SECRET_NAME.search(name) and len(value.strip()) >= shortest and not os.path.exists(value):
            yield value.strip()
