"""How `hunt` and `compare --shrink` end."""

from typing import NoReturn

import click

from harness.errors import InputError
from harness.hunt.case_file import case_text, write_case
from harness.hunt.judging import Match
from harness.hunt.reporting import progress_made, rerun_command, suspects
from harness.hunt.shrinking import Shrunk


def conclude_with_case(shrunk: Shrunk, requests: int, match: Match, origin: str) -> NoReturn:
    """Print the failure, write its case and exit with 1. `requests` is how many it had at first."""
    failure = shrunk.failure
    click.echo(f"{failure.verdict.render()}\n\n{progress_made(shrunk, requests)}")
    text = case_text(failure, f"Breaks `{failure.finding.rule}` on {' or '.join(suspects(match))}. {origin}")
    try:
        path = write_case(text, failure.finding.rule)
    except InputError as error:
        click.echo(f"error: {error}", err=True)
        click.echo(f"The case:\n{text}")
    else:
        click.echo(f"Case: {path}\nReproduce: {rerun_command(match, path)}")
    raise click.exceptions.Exit(1)
