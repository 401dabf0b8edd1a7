"""`harness init`."""

import shlex
from pathlib import Path

import click

from harness.conformance.scaffold import ON_THE_ADAPTER, write_adapter, write_first_case


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--adapter", is_flag=True, help="Also write an adapter for your own system, and a CI workflow for it.")
def command(folder: Path, adapter: bool) -> None:
    """Give a repository its first conformance case, its golden, and the schema for editors.

    No file is overwritten.

    \b
    Examples:
      harness init && pytest --conformance
      harness init --adapter
    """
    for path, written in (write_first_case(folder) | (write_adapter(folder) if adapter else {})).items():
        click.echo(f"wrote {path}" if written else f"kept {path}, which exists")
    go_there = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    if adapter:
        click.echo(f"\nNext, run the suite on the adapter's toy engine:\n  {go_there}{ON_THE_ADAPTER}")
        click.echo("Then put your own engine in its place, and fill in HARNESS_SOURCE in the workflow.")
        return
    click.echo(f"\nNext, run the case:\n  {go_there}pytest --conformance")
    click.echo("After you change or add a case, write its golden:\n  pytest --conformance --snapshot-update")
