"""Telling a case file by its name, which needs none of a case's models."""

import re

SUFFIX = ".case.yaml"
_ANY_SUFFIX = re.compile(r"\.case\.ya?ml$", re.IGNORECASE)


def is_case(file: str) -> bool:
    """By its name, which may also end in `.yml` or have capitals."""
    return bool(_ANY_SUFFIX.search(file))


def without_suffix(file: str) -> str:
    return _ANY_SUFFIX.sub("", file)
