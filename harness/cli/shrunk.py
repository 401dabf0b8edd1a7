"""How `hunt` and `compare --shrink` end."""

from dataclasses import replace
from typing import NoReturn

import click

from harness.errors import InputError
from harness.tools.hunt.case_file import MOST_REQUESTS, case_text, write_case, write_spec
from harness.tools.hunt.oracle import Comparison
from harness.tools.hunt.reporting import known_entry, progress_made, rerun_command, resume_command, suspects
from harness.tools.hunt.shrinking import Shrunk


def conclude_with_case(shrunk: Shrunk, requests: int, comparison: Comparison, origin: str) -> NoReturn:
    """Print the failure, write its case and exit with 1. `requests` is how many it had at first."""
    failure = shrunk.failure
    verdict = replace(failure.verdict, findings=failure.unknown or failure.verdict.findings)
    click.echo(f"{verdict.render()}\n\n{progress_made(shrunk, requests)}")
    if len(failure.spec["requests"]) > MOST_REQUESTS:
        spec = write_spec(failure.spec, failure.finding.rule)
        click.echo(f"Too large for a case. Spec: {spec}\nReproduce: {resume_command(comparison, spec)}")
        raise click.exceptions.Exit(1)
    text = case_text(failure, f"Breaks `{failure.finding.rule}` on {' or '.join(suspects(comparison))}. {origin}")
    try:
        path = write_case(text, failure.finding.rule)
    except InputError as error:
        click.echo(f"error: {error}", err=True)
        click.echo(f"The case:\n{text}")
    else:
        if entry := known_entry(comparison, failure, path):
            click.echo(f"To accept this and hunt on, put under `divergences` in a known file:\n{entry}")
        click.echo(f"Case: {path}\nReproduce: {rerun_command(comparison, path)}")
    raise click.exceptions.Exit(1)
