"""The conformance case document. The models check shape; `harness.conformance.cases` checks a case against its spec."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from harness.events.log import FIELDS
from harness.rule_sets import EngineType
from harness.spec.base import Count, Model, Name, NonNegative, Positive, Version1
from harness.spec.engine import TimingMode
from harness.spec.features import Feature
from harness.spec.replay import PoolName, ReplaySpec

AxisName = Literal["engine_type", "timing_mode", "rules"]
Status = Literal["completed", "rejected", "failed", "canceled"]
HoldsFor = Literal["any", "rules"]

if TYPE_CHECKING:
    Kind = str
else:
    Kind = Literal[tuple(FIELDS)]


class Axes(Model):
    """The case runs once for each combination. A value replaces the spec's own, in every pool."""

    engine_type: Annotated[list[EngineType], Field(min_length=1)] | None = None
    timing_mode: Annotated[list[TimingMode], Field(min_length=1)] | None = None
    rules: Annotated[list[Name], Field(min_length=1)] | None = Field(
        default=None, description="Rule sets. Each runs with those of the case's engine types that it has."
    )
    same_events: list[AxisName] = Field(
        default_factory=list, description="Axes that are meant to change nothing: their values must give equal events."
    )


class Only(Model):
    """The cells to which an expectation applies."""

    engine_type: EngineType | None = None
    timing_mode: TimingMode | None = None
    rules: Name | None = None


class Expectation(Model):
    """What every expectation may carry."""

    only: Only = Field(default_factory=Only)
    holds_for: HoldsFor | None = Field(default=None, description="Overrides the case's.")


class RequestExpectation(Expectation):
    """How one request ends."""

    id: Name
    status: Status | None = None
    output_length: Count | None = None
    first_reuse: Count | None = Field(None, description="`reused_input_tokens` of its first admission.")
    reason_contains: Name | None = Field(None, description="Text that its `reason` includes.")


class Pattern(Model):
    """Matches the events that have all the given values."""

    kind: Kind
    request: Name | None = None
    pool: PoolName | None = None
    worker: Count | None = None
    input_length: Count | None = None
    requested_output_length: Count | None = None
    overlap_blocks: Count | None = None
    best_overlap_blocks: Count | None = None
    reused_input_tokens: Count | None = None
    index: Count | None = None
    status: Status | None = None
    output_length: Count | None = None
    missing_tokens: Count | None = None
    tokens: Count | None = None
    duration_ms: NonNegative | None = None
    outcome: Literal["success", "canceled"] | None = None
    first_block: Count | None = None
    blocks: Count | None = Field(None, description="How many blocks the event lists.")
    holder: Name | None = None
    fault: Name | None = None
    used_blocks: Count | None = None
    last_active_ms: NonNegative | None = None


class EventExpectation(Expectation, Pattern):
    """Matching events occur: at least once, unless `count` or `at_ms` says more."""

    count: Count | None = Field(None, description="Exactly this many; 0 for never.")
    at_ms: Annotated[list[NonNegative], Field(min_length=1)] | None = Field(
        None, description="One time for each match. A real clock is held only to their number."
    )
    not_before_ms: NonNegative | None = Field(None, description="No match is earlier, on a virtual clock.")


class OrderExpectation(Expectation):
    """Every pattern matches, and the first match of each comes before the first match of the next."""

    sequence: list[Pattern] = Field(min_length=2)


class RunningExpectation(Expectation):
    """The requests that are decoding at one time: past their first token, and neither preempted nor ended."""

    at_least: Positive | None = Field(default=None, description="At some time there are this many.")
    at_most: Positive | None = Field(default=None, description="There are never more.")
    tokens_at_most: Positive | None = Field(
        default=None, description="Their prompts and outputs, but for each one's newest token, are never longer."
    )


class Expect(Model):
    """What must happen. Each cell needs at least one expectation."""

    requests: list[RequestExpectation] = Field(default_factory=list)
    events: list[EventExpectation] = Field(default_factory=list)
    order: list[OrderExpectation] = Field(default_factory=list)
    running: list[RunningExpectation] = Field(default_factory=list)


class Case(Model):
    """A spec, the axes to run it over, and what must happen in it."""

    version: Version1 = 1
    description: Name
    axes: Axes = Field(default_factory=Axes)
    needs_virtual_clock: Name | None = Field(None, description="Why the outcome would be a race on a real clock.")
    holds_for: HoldsFor | None = Field(
        None,
        description="Who must meet the expectations: `any` correct engine, or only a system that follows the cell's "
        "`rules`. Default: `rules` if the case names a rule set, and for an entry with `at_ms`, `reason_contains`, "
        "`only.rules` or `only.engine_type`.",
    )
    needs: list[Feature] = Field(default=[], description="The features that it is about, beyond those its spec uses.")
    spec: ReplaySpec
    expect: Expect
