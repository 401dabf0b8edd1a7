"""Options that several commands share: the target, and the pool that work is spread over."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from harness.errors import InputError
from harness.rule_sets import rows_of, rule_set_names
from harness.spec.limits import MAX_TIMEOUT_S
from harness.targets.table import TARGETS

F = TypeVar("F", bound=Callable[..., Any])

_MAX_JOBS = 1024
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[\w:.%]+\]):\d{1,5}")


class Between(click.types.FloatParamType):
    """Like click's FloatRange, which lets NaN through."""

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = low, high

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not self._low <= number <= self._high:
            self.fail(f"must be from {self._low:,} to {self._high:,}", param, ctx)
        return number


SECONDS = Between(0.001, MAX_TIMEOUT_S)


RULES_HELP = (
    f"Whose scheduling to follow: {', '.join(rule_set_names())}. Default: the target's, else the engine type's."
)


def _known_rules(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    try:
        rows_of(name)
    except LookupError as error:
        raise click.BadParameter(str(error)) from None
    return name


rules_option = click.option("--rules", metavar="NAME", callback=_known_rules, help=RULES_HELP)
"""For the commands that make their own specs. The others leave `--rules` to the spec's loader."""


def target_settings(command: F) -> F:
    """Add `target_python` and `target_timeout`."""
    command = click.option(
        "--target-timeout", type=SECONDS, metavar="SECONDS", help="Count a target as stalled after this long."
    )(command)
    return click.option("--target-python", metavar="PATH", help="The interpreter that has the target's system.")(
        command
    )


def target_options(command: F) -> F:
    """Add `target`, and its settings."""
    return click.option(
        "--target",
        default="offline",
        show_default=True,
        metavar="TARGET",
        help=f"What runs the input: {', '.join(f'{info.name} ({info.summary})' for info in TARGETS.values())}, "
        "a server's URL (http://HOST:PORT#model=NAME; its key in $HARNESS_API_KEY), python:FILE, command:PROGRAM, "
        "keep-alive:PROGRAM, or an installed target's name.",
    )(target_settings(command))


def pool_options(command: F) -> F:
    """Add `jobs` and `cluster`."""
    command = click.option(
        "--cluster", metavar="ADDRESS", help="Run on the Dask cluster whose scheduler is here, as in tcp://host:8786."
    )(command)
    return click.option(
        "-j", "--jobs", type=click.IntRange(1, _MAX_JOBS), metavar="N", help="Local processes. Default: one a core."
    )(command)


def check_pool_options(jobs: int | None, cluster: str | None) -> None:
    if cluster is not None and jobs is not None:
        raise InputError("--jobs counts local processes; with --cluster, each thread of a Dask worker runs one")
    # Given less, Dask would choose a host, or start a cluster of its own.
    if cluster is not None and not _ADDRESS.fullmatch(cluster):
        raise InputError("--cluster needs a host and a port, as in tcp://host:8786")
