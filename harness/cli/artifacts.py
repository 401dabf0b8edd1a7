"""`harness artifacts`."""

from typing import Any

import click

from harness.cli.flags import AGGREGATED, HARDWARE, LOAD, RULES, SYNTHETIC, TRACE, InSections, flags_of, source_argument
from harness.cli.output import ProgressLine, refuse_clashes, warn


@click.command("artifacts", cls=InSections)
@source_argument
@flags_of(RULES, HARDWARE, AGGREGATED, LOAD, TRACE, SYNTHETIC)
@click.option("-o", "--output", default="-", metavar="FILE", help="Where to write. Default: standard output.")
@click.option(
    "--visibility",
    type=click.Choice(["native", "pass-start", "pass-end"]),
    default="native",
    show_default=True,
    help="The time that a KV event carries.",
)
def command(source: tuple[str, ...], output: str, visibility: Any, **flags: Any) -> None:
    """Run INPUT on one worker, and write its requests, output signals and KV events as JSON.

    \b
    Example:
      harness artifacts trace.jsonl --max-requests 100 --visibility pass-start -o artifacts.json
    """
    from harness.api import load
    from harness.tools.artifacts.run import record

    refuse_clashes(source, [output])
    with ProgressLine("requests") as progress:
        artifacts = record(load(source, flags), visibility, progress)
    warn(artifacts.warnings)
    artifacts.write(output)
