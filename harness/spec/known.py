"""The known-divergences file: failures that the user accepts, each with a reason."""

from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import Field, JsonValue

from harness.errors import InputError
from harness.spec.base import Model, Name, Version1
from harness.spec.loading.documents import Document, locate, read_document, validate
from harness.spec.messages import FieldErrors
from harness.util.target_names import target_label
from harness.util.text import StrPath

KEY = "divergences"
"""The key that tells this document from a spec."""

NO_EVIDENCE = ("nothing-checked", "nothing-compared", "ends-shown")
"""These rules say that a log shows nothing, which no reason makes acceptable."""


class Described(Model):
    """One kind of finding. A key that is left out matches anything."""

    rule: Name = Field(
        description="An invariant's id, the level of the comparison, `expect`, or `target-error` for a crash."
    )
    request: Name | None = Field(default=None, description="The request in which it shows.")
    field: Name | None = Field(None, description="A pattern of `kind.field`, or of the kind of an event.")
    pool: Name | None = Field(default=None, description="The pool in which it shows.")
    value: JsonValue = Field(
        None,
        description="What the target has there: the field's value, the kind that it has instead, or a stall's "
        "requests.",
    )
    message_contains: Name | None = Field(None, description="Text that the finding's message includes.")


class Divergence(Model):
    """One accepted fault. In a pattern, `*` stands for any text and `?` for one character."""

    target: Name = Field(description="The target as it is named on the command line, or a pattern.")
    cells: Annotated[list[Name], Field(min_length=1)] | None = Field(
        None,
        description="Patterns of cell ids. Each cell that matches must fail so. Without this key any may, none must.",
    )
    findings: Annotated[list[Described], Field(min_length=1)] | None = Field(None, description="How the fault shows.")
    consequences: list[Described] = Field(default_factory=list, description="Accepted only after one of `findings`.")
    logs: dict[Name, Name] | None = Field(
        None, description="The digest of the target's log in each cell. Any other log is another fault."
    )
    rules: Annotated[list[Name], Field(min_length=1)] | None = Field(
        None, description="In place of `findings`: the rules that may fail, each in one way."
    )
    message_contains: Name | None = Field(None, description="Text that the message of each accepted finding includes.")
    reason: Annotated[str, Field(pattern=r"\S")] = Field(description="What is wrong, and why it is accepted.")

    def is_about(self, target: str) -> bool:
        """`target` is as it was given. An entry may also name it as reports do."""
        return any(name == self.target or fnmatchcase(name, self.target) for name in (target, target_label(target)))

    def lists(self, cell: str) -> bool:
        return any(matches(cell, pattern) for pattern in self.cells or ())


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
    if faults := [((KEY, index, *at), fault) for index, entry in enumerate(entries) for at, fault in _mistakes(entry)]:
        raise InputError(*locate(faults, document))
    return {str(document.problem((KEY, index), "")): entry for index, entry in enumerate(entries)}


def _mistakes(entry: Divergence) -> FieldErrors:
    if (entry.findings is None) == (entry.rules is None):
        yield (), "give either `findings` or `rules`. A failing cell prints the entry that describes it"
    if entry.consequences and not entry.findings:
        yield ("consequences",), "needs `findings`"
    for cell in entry.logs or ():
        if not entry.lists(cell):
            yield ("logs", cell), "is not among the entry's `cells`"
    named = {"findings": entry.findings or [], "consequences": entry.consequences}
    rules = [("rules", rule) for rule in entry.rules or ()] + [(key, d.rule) for key in named for d in named[key]]
    for key, rule in rules:
        if rule in NO_EVIDENCE:
            yield (key,), f"{rule} cannot be accepted: a target that shows nothing never passes"
