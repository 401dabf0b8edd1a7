"""Errors that users see. Each carries the exit status of the command that raises it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Problem:
    """One thing wrong with an input, and where it is."""

    message: str
    file: str | None = None
    line: int | None = None
    field: str | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        return ": ".join(part for part in (place, self.field, self.message) if part)


class HarnessError(Exception):
    """Base of every error that is reported without a traceback."""

    exit_status = 2


class InputError(HarnessError):
    """A spec, case, trace, log or option is wrong."""

    def __init__(self, *problems: Problem | str) -> None:
        self.problems = tuple(p if isinstance(p, Problem) else Problem(p) for p in problems)
        super().__init__(*self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class UnsupportedError(InputError):
    """The input is valid, but this target cannot run it."""


class TargetError(HarnessError):
    """The target is missing, crashed or wrote something unreadable."""

    exit_status = 3


class MissingTargetError(TargetError):
    """The target is not there at all, so no other scenario would run either."""
