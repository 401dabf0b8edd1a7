"""`harness schema`."""

from pathlib import Path

import click

from harness.schemas import NAMES, file_name, schema_text
from harness.util.files import write_atomically


@click.command("schema")
@click.argument("name", type=click.Choice(NAMES), required=False)
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write the named schema, or else all of them, to DIR/NAME.schema.json.",
)
def command(name: str | None, output_dir: Path | None) -> None:
    """Print a JSON Schema (draft 2020-12); with no name, the spec's.

    A schema checks shape. `harness validate` also checks the rules that span fields.

    \b
    Examples:
      harness schema case
      harness schema --output-dir schemas
    """
    if output_dir is None:
        click.echo(schema_text(name or "spec"), nl=False)
        return
    for each in [name] if name else NAMES:
        path = output_dir / file_name(each)
        with write_atomically(path) as stream:
            stream.write(schema_text(each))
        click.echo(f"wrote {path}")
