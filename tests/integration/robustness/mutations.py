"""Seeded damage to a file: to its bytes, to one of its values, or to the shape of its data."""

import gzip
import json
import re
from contextlib import suppress
from copy import deepcopy

# Lengths are small or past their limit, so that whatever is accepted also runs at once.
VALUES = [
    *(None, True, 0, 1, 2, 3, -1, 17, 0.5, -0.0, 5e-324, 1e-9, 1e15, 1e308, 2**31, 2**53 + 1, 2**63, 2**64, 10**400),
    *("", " ", "x", "-", ".", "0", "r0", "a\0b", "\ud800", "é\n\x1b[2J", "{0}%s[", "x" * 5000),
    *([], [[]], [None], [0, 0], [-1], ["x"], {}, {"": None}, {"kind": []}, [{}]),
]
WORDS = [
    *(json.dumps(value).encode() for value in VALUES),
    *(b"NaN", b".inf", b"1e999", b"0x" + b"f" * 4000, b"9" * 5000, b"0o8", b"1_", b"._", b"~", b"2026-13-45"),
    *(b"&a", b"*a", b"<<", b"? ", b"!!binary a", b"!!set {}", b"!!int", b"!!float ''", b"!", b"|9", b'"\\U7fffffff"'),
    *(b"\n---\n", b"%YAML 1.1\n", b"\0", b"\xff", b"\xef\xbb\xbf", b"\r", b"\t", b'"', b"'", b",", b";", b":", b"#"),
    *(b"[", b"]", b"{", b"}", b"[" * 70 + b"]" * 70, b"[" * 1200 + b"]" * 1200, "²".encode(), "\u2028".encode()),
]
_WORD = re.compile(rb'"[^"\n]*"|[\w.+-]+')


def mutated(data, dice):
    for _ in range(dice.choice((1, 1, 1, 2, 3))):
        data = dice.choice((_bytes, _word, _word, _line, _shape, _shape, _shape))(data, dice) or data
    if dice.random() < 0.04:
        data = dice.choice((_gzipped, _widened))(data)
        return _bytes(data, dice) if dice.random() < 0.5 else data
    return data


def _gzipped(data):
    return gzip.compress(data, mtime=0)


def _widened(data):
    return data.decode(errors="replace").encode("utf-16")


def _bytes(data, dice):
    at = dice.randrange(len(data))
    middle = dice.choice((b"", dice.randbytes(1), dice.choice(WORDS)))
    return data[:at] + middle + data[at + dice.choice((0, 1, 1, 1, 9, len(data))) :]


def _word(data, dice):
    if not (words := list(_WORD.finditer(data))):
        return None
    old = dice.choice(words)
    return data[: old.start()] + dice.choice((dice.choice(WORDS), dice.choice(words)[0])) + data[old.end() :]


def _line(data, dice):
    lines = data.splitlines(keepends=True)
    line = lines.pop(dice.randrange(len(lines)))
    for _ in range(dice.randrange(3)):
        lines.insert(dice.randint(0, len(lines)), line)
    return b"".join(lines)


def _shape(data, dice):
    """Change one value of a line of JSON, and keep it JSON."""
    lines = data.splitlines()
    at = dice.choice((0, dice.randrange(len(lines)), dice.randrange(len(lines))))
    with suppress(ValueError, RecursionError, IndexError):
        root = json.loads(lines[at])
        places = list(_places(root))
        (holder, key), (other, other_key) = dice.choice(places), dice.choice(places)
        if dice.random() < 0.2:
            del holder[key]
        else:
            holder[key] = dice.choice(VALUES) if dice.random() < 0.8 else deepcopy(other[other_key])
        lines[at] = json.dumps(root).encode()
        return b"\n".join(lines)
    return _word(data, dice)


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
