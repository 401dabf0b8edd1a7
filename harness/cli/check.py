"""`harness check`."""

import click

from harness.checks.alone import check_alone
from harness.checks.history import history_of
from harness.cli.judging import conclude
from harness.events.files import open_log
from harness.util.gc_pause import gc_paused


@click.command("check")
@click.argument("log")
@gc_paused()
def command(log: str) -> None:
    """Check a stored event log against the invariants. LOG may be - for standard input.

    A rule whose evidence the log lacks is listed as not observable.

    Exit status: 0 all rules hold; 1 a rule is broken, or none could be checked; 2 the log is unreadable;
    3 a server does not report the cache hits that it must have had.

    \b
    Example:
      harness replay trace.jsonl --events run.jsonl
      harness check run.jsonl
    """
    conclude(check_alone(history_of(open_log(log))))
