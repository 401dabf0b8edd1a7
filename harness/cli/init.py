"""`harness init`."""

import shlex
from pathlib import Path

import click

from harness.conformance.scaffold import write_first_case


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
def command(folder: Path) -> None:
    """Give a repository its first conformance case, its golden, and the schema for editors.

    No file is overwritten.

    \b
    Example:
      harness init && pytest --conformance
    """
    for path, written in write_first_case(folder).items():
        click.echo(f"wrote {path}" if written else f"kept {path}, which exists")
    go_there = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    click.echo(f"\nNext, run the case:\n  {go_there}pytest --conformance")
    click.echo("After you change or add a case, write its golden:\n  pytest --conformance --snapshot-update")
