"""The report as data. Each system says how it was judged, so reports combine by joining their lists."""

from collections import Counter
from collections.abc import Iterable
from typing import Final, Literal

from pydantic import ConfigDict, Field

from harness.errors import InputError, Problem
from harness.spec.base import Model, Version1
from harness.spec.loading.documents import read_document, validate

FORMAT: Final = "harness.conformance"

Outcome = Literal["passed", "failed", "known", "not observable"]
OUTCOMES: Final[tuple[Outcome, ...]] = ("passed", "failed", "known", "not observable")


class _Written(Model):
    # A later release may add keys.
    model_config = ConfigDict(extra="ignore")


class Failure(_Written):
    """Why a cell failed."""

    divergence: str = Field(description="The first divergence or, if there is none, the first rule that was broken.")
    reproduce: str | None = Field(description="The command that runs this cell again. Secrets are left out of it.")
    text: str = Field(description="All that pytest printed.")


class Cell(_Written):
    """One case, with one value on each axis."""

    id: str
    test: str = Field(description="Its node id in pytest.")
    description: str
    area: str = Field(description="The folder of its case.")
    engine_type: str
    timing_mode: str | None = Field(description="Null without a handoff.")
    outcome: Outcome
    judged: Literal["in full", "in part", "no"]
    expectations: int = Field(description="How many of its case's expectations apply to this system.")
    reasons: list[str] = Field(description="Why it is not observable, or the known divergences that it shows.")
    needs: list[str] = Field(description="The additions to the capabilities that it would need.")
    fitted: str | None = Field(description="What was changed in the case to fit the system's limits.")
    verdicts: str = Field(description="The verdicts that passed, with what each did not check.")
    failure: Failure | None


class System(_Written):
    """One target in one run."""

    name: str = Field(description="The `system` of its capabilities, or else the target.")
    target: str
    versions: list[str] = Field(description="Those that its logs gave.")
    rules: list[str] = Field(description="The rule sets that it was judged under. `own` stands for none of ours.")
    against: list[str] = Field(description="What it was compared with: a target, `golden` or `none`.")
    result: Literal["passed", "failed", "incomplete"] = Field(
        description="`incomplete` if no cell failed, but none was judged in full or the run had `problems`."
    )
    problems: list[str] = Field(description="What went wrong in the run outside the cells.")
    notices: list[str] = Field(description="What the run left out, and other remarks.")
    command: str = Field(description="The command that made this report. Secrets are left out of it.")
    date: str = Field(description="The day of the run, in UTC.")
    harness_version: str
    cells: list[Cell]


class Report(_Written):
    """What `--conformance-report` and `harness combine` write."""

    format: Literal["harness.conformance"]
    version: Version1
    systems: list[System]


def outcomes(cells: Iterable[Cell]) -> Counter[str]:
    return Counter(cell.outcome for cell in cells)


def read_report(path: str) -> Report:
    if path.lower().endswith((".html", ".htm")):
        raise InputError(Problem("a page cannot be read back; write data with --conformance-report=FILE.json", path))
    document = read_document(path)
    if not isinstance(document.data, dict) or document.data.get("format") != FORMAT:
        raise InputError(Problem("not a conformance report, as --conformance-report=FILE.json writes", document.file))
    return validate(Report, document)
