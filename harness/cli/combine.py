"""`harness combine`."""

import click

from harness.cli.output import refuse_clashes
from harness.conformance.report.model import FORMAT, Report, read_report
from harness.conformance.report.writing import write_report


@click.command()
@click.argument("reports", metavar="REPORT...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    default="-",
    metavar="FILE",
    help="Where to write: .html for a page, .json for data, .md for the table alone. Default: print the table.",
)
def command(reports: tuple[str, ...], output: str) -> None:
    """Join the JSON files of `pytest --conformance-report` into one table of systems.

    Exit status: 0 the file was written, whatever it shows; 2 a report is unreadable.

    \b
    Example:
      pytest --conformance --conformance-builtin --conformance-target=offline -k first --conformance-report=a.json
      harness combine a.json -o systems.html
    """
    refuse_clashes(reports, [output])
    systems = [system for path in reports for system in read_report(path).systems]
    write_report(Report(format=FORMAT, version=1, systems=systems), output)
    if output != "-":
        click.echo(f"Wrote {output}.")
