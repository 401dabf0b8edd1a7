"""The known-divergences file: failures that the user accepts, each with a reason."""

from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import Field

from harness.errors import InputError
from harness.spec.base import Model, Name, Version1
from harness.spec.documents import Document, locate, read_document, validate
from harness.text import StrPath

KEY = "divergences"
"""The key that tells this document from a spec."""

NO_EVIDENCE = ("nothing-checked", "nothing-compared")
"""These rules say that a log shows nothing, which no reason makes acceptable."""


class Divergence(Model):
    """One accepted fault. In a pattern, `*` stands for any text and `?` for one character."""

    target: Name = Field(description="The target as it is named on the command line, or a pattern.")
    cells: Annotated[list[Name], Field(min_length=1)] | None = Field(
        None,
        description="Patterns of cell ids. Each cell that matches must fail so. Without this key any may, none must.",
    )
    rules: list[Name] = Field(min_length=1, description="The rules that may fail, as a report has them in brackets.")
    message_contains: Name | None = Field(None, description="Text that the report of each such failure includes.")
    reason: Annotated[str, Field(pattern=r"\S")] = Field(description="What is wrong, and why it is accepted.")

    def is_about(self, target: str) -> bool:
        return target == self.target or fnmatchcase(target, self.target)

    def lists(self, cell: str) -> bool:
        return any(matches(cell, pattern) for pattern in self.cells or ())

    def accepts(self, rule: str, message: str) -> bool:
        return rule in self.rules and (self.message_contains or "") in message


class KnownDivergences(Model):
    """Failures that do not fail a run."""

    version: Version1
    divergences: list[Divergence]


def matches(cell: str, pattern: str) -> bool:
    """The name of a case stands for all its cells."""
    return cell == pattern or fnmatchcase(cell, pattern) or fnmatchcase(cell, f"{pattern}.*")


def load_known(path: StrPath) -> dict[str, Divergence]:
    """The entries, by the file and line where they stand."""
    return known_in(read_document(path, KnownDivergences))


def known_in(document: Document) -> dict[str, Divergence]:
    entries = validate(KnownDivergences, document).divergences
    if faults := [
        ((KEY, index, "rules"), f"{rule} cannot be accepted: a target that shows nothing never passes")
        for index, entry in enumerate(entries)
        for rule in entry.rules
        if rule in NO_EVIDENCE
    ]:
        raise InputError(*locate(faults, document))
    return {str(document.problem((KEY, index), "")): entry for index, entry in enumerate(entries)}
