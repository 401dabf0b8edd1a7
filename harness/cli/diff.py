"""`harness diff`."""

import click

from harness.checks.compare.logs import Level, default_level, judge_stored, standard_of
from harness.cli.judging import conclude, level_option
from harness.errors import InputError
from harness.events.files import open_log
from harness.util.gc_pause import gc_paused
from harness.util.text import display_name


@click.command("diff")
@click.argument("expected")
@click.argument("actual")
@level_option
@gc_paused()
def command(
    expected: str,
    actual: str,
    level: Level | None,
    relative_tolerance: float | None,
    absolute_tolerance_ms: float | None,
) -> None:
    """Compare two stored event logs on what both observe, and hold each to the invariants.

    Runs with the KV router may break ties differently. `harness compare` follows the ties, and this cannot.

    Exit status: 0 they conform; 1 they diverge, break a rule or have nothing in common; 2 a log is unreadable;
    3 a host was too busy for a timing verdict.

    \b
    Example:
      harness diff offline.jsonl live.jsonl --level causal
    """
    if expected == actual == "-":
        raise InputError("only one of the two logs can come from standard input")
    first = open_log(expected)
    logs = first, open_log(actual, like=first)
    standard = standard_of(level, relative_tolerance, absolute_tolerance_ms) or default_level(*logs)
    verdict = judge_stored(*logs, standard, names=(display_name(expected), display_name(actual)))
    conclude(verdict, level=standard if isinstance(standard, str) else "timing")
