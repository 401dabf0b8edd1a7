"""What a target can do, declared once: by its row in the table, by its adapter, or in a file."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal

from pydantic import Discriminator, Field, Tag

from harness.errors import InputError
from harness.events.log import FIELDS
from harness.events.values import FaultKind
from harness.rule_sets import EngineType, has_engine_type, rule_set_names
from harness.spec.base import Model, Name, Positive, Version1
from harness.spec.features import Feature, Topology
from harness.spec.loading.documents import Document, locate, read_document, validate
from harness.spec.messages import FieldErrors
from harness.util.spelling import did_you_mean
from harness.util.text import StrPath

OWN_RULES: Final = "own"
SPEC_RULES: Final = "spec"

if TYPE_CHECKING:
    _Kind = str
else:
    _Kind = Literal[tuple(FIELDS)]


class Range(Model):
    """The values that a setting can take."""

    min: Positive = Field(default=1, description="The least.")
    max: Positive | None = Field(default=None, description="The greatest.")
    multiple_of: Positive = Field(default=1, description="Every value is a multiple of this.")

    def nearest(self, value: int) -> int:
        """Return the first value of the range from this one up, or else its last."""
        step = self.multiple_of
        above = -(-max(value, self.min) // step) * step
        return above if self.max is None else min(above, self.max // step * step)


_BY_FORM = Discriminator(lambda value: "range" if isinstance(value, dict | Range) else "number")
_Limit = Annotated[Annotated[Positive, Tag("number")] | Annotated[Range, Tag("range")], _BY_FORM] | None


class Limits(Model):
    """The keys of `engine.rank` that the system cannot take from the spec: each with its one value, or its range."""

    block_size: _Limit = None
    num_gpu_blocks: _Limit = None
    max_num_seqs: _Limit = None
    max_num_batched_tokens: _Limit = None
    max_model_len: _Limit = None
    enable_prefix_caching: bool | None = None
    enable_chunked_prefill: bool | None = None
    async_scheduling: bool | None = None

    def range_of(self, setting: str) -> Range:
        limit = getattr(self, setting)
        return Range(min=limit, max=limit) if isinstance(limit, int) else limit or Range()

    def nearest(self, setting: str, value: int) -> int:
        """Return the value that the system has if it is asked for this one."""
        limit = getattr(self, setting)
        return limit if isinstance(limit, bool) else value if limit is None else self.range_of(setting).nearest(value)


class Capabilities(Model):
    """What a system can run and report. It lacks whatever is not listed, and is held to all that is."""

    version: Version1 = 1
    system: Name | None = Field(default=None, description="Its name in reports and in the folder of its goldens.")
    system_version: Name | None = Field(default=None, description="Default: the `target_version` of its logs.")
    clock: Literal["virtual", "real"] | None = Field(default=None, description="Default: the `clock` of its logs.")
    rules: Name = Field(
        default=OWN_RULES,
        description="How it schedules: by its `own` rules, by the rule set of this name, or by that of each `spec`.",
    )
    engine_types: Annotated[list[EngineType], Field(min_length=1)] = Field(
        default=["vllm"], description="The engines in whose terms it takes its settings."
    )
    topologies: Annotated[list[Topology], Field(min_length=1)] = Field(
        default=["aggregated"], description="The values of `topology.kind` that it runs."
    )
    features: list[Feature] = Field(default=[], description="What it has of the features that a case may need.")
    faults: list[FaultKind] = Field(default=[], description="The kinds of fault that it can inject.")
    limits: Limits = Field(default_factory=Limits)
    events: dict[_Kind, list[str]] | None = Field(
        default=None, description="Each kind of event that it reports, with its fields. Default: what each log says."
    )
    may_refuse: bool = Field(
        default=False, description="It has limits that cannot be stated here, so a refusal of a spec is no failure."
    )

    @property
    def rule_set(self) -> str | None:
        """The one rule set that describes the system, if there is one."""
        return None if self.rules in (OWN_RULES, SPEC_RULES) else self.rules


def load_capabilities(path: StrPath) -> Capabilities:
    return capabilities_in(read_document(path, Capabilities))


def declare(declared: Mapping[str, Any], source: str | None = None) -> Capabilities:
    """Check capabilities that are given as data. `source` stands for the file in an InputError."""
    return capabilities_in(Document(declared, source))


def capabilities_in(document: Document) -> Capabilities:
    capabilities = validate(Capabilities, document)
    if mistakes := list(_mistakes(capabilities)):
        raise InputError(*locate(mistakes, document))
    return capabilities


def _mistakes(declared: Capabilities) -> FieldErrors:
    if declared.rules not in (names := [OWN_RULES, SPEC_RULES, *rule_set_names()]):
        yield ("rules",), f"must be one of {', '.join(names)}{did_you_mean(declared.rules, names)}"
    elif rules := declared.rule_set:
        for engine_type in declared.engine_types:
            if not has_engine_type(rules, engine_type):
                yield ("engine_types",), f"{rules} has no {engine_type} engine"
    for setting, limit in declared.limits:
        if isinstance(limit, Range) and limit.nearest(limit.min) < limit.min:
            yield ("limits", setting), "no value lies in this range"
    for kind, fields in (declared.events or {}).items():
        for position, name in enumerate(fields):
            if name not in FIELDS[kind]:
                yield ("events", kind, position), f"{kind} has the fields: {', '.join(FIELDS[kind]) or 'none'}"
    if declared.events is not None and not {"status", "output_length"} <= set(declared.events.get("terminal", ())):
        yield ("events",), "needs `terminal` with `status` and `output_length`: without them no case can pass"
    if declared.faults and "disaggregated" not in declared.topologies and "aggregated faults" not in declared.features:
        yield ("faults",), "needs the feature `aggregated faults`, or the topology `disaggregated`"
