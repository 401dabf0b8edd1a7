"""Building blocks that give pydantic and the generated JSON Schemas the same verdicts."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from harness.spec.limits import MAX_TIME_MS, MAX_TOKENS, UNLIMITED

UPGRADE = "upgrade replay-harness"


def _whole(value: object) -> object:
    # JSON Schema counts 4.0 as an integer, and strict pydantic does not.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unrounded(value: object) -> object:
    if isinstance(value, float) and 2**53 <= value < 2**64:
        raise ValueError(f"must be written without a point or an exponent: {value!r} may have lost digits")
    return _whole(value)


def _readable(value: object) -> object:
    if type(version := _whole(value)) is int and version > 1:
        raise ValueError(f"this release reads version 1, not version {version}; {UPGRADE}")
    return version


Whole = BeforeValidator(_whole)

Count = Annotated[int, Field(ge=0, le=UNLIMITED), Whole]
Positive = Annotated[int, Field(ge=1, le=UNLIMITED), Whole]
Tokens = Annotated[int, Field(ge=0, le=MAX_TOKENS), Whole]
UInt32 = Annotated[int, Field(ge=0, lt=2**32), Whole]
UInt64 = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_unrounded)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Duration = Annotated[float, Field(ge=0, le=MAX_TIME_MS)]
AboveZero = Annotated[float, Field(gt=0)]
Name = Annotated[str, Field(min_length=1)]
Version1 = Annotated[int, Field(ge=1, le=1), BeforeValidator(_readable)]


class Model(BaseModel):
    """An object in which an unknown key is an error."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True, defer_build=True)


class OpenModel(Model):
    """An object in which Dynamo ignores unknown keys. We accept those that look like no setting."""

    model_config = ConfigDict(extra="allow")


def changed(model: BaseModel, *names: str) -> list[str]:
    """Those of the fields that were given another value than their default."""
    fields = type(model).model_fields
    given = (name for name in names if name in model.model_fields_set)
    return [name for name in given if getattr(model, name) != fields[name].get_default(call_default_factory=True)]
