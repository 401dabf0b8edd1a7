"""`harness setup`."""

import click

from harness.targets.environments import build
from harness.targets.table import EARLIER_VERSIONS, RECIPES, TARGETS

_SERVED = [
    f"`{name}` is an earlier version, for --target-python."
    if recipe in EARLIER_VERSIONS
    else f"`{name}` serves {', '.join(info.name for info in TARGETS.values() if info.setup is recipe)}."
    for name, recipe in RECIPES.items()
]


@click.command(epilog=" ".join(_SERVED))
@click.argument("targets", metavar=f"{{{'|'.join(RECIPES)}}}...", nargs=-1, required=True, type=click.Choice(RECIPES))
@click.option("--force", is_flag=True, help="Build it again, even if it is there.")
def command(targets: tuple[str, ...], force: bool) -> None:
    """Install an outside system for its target, in an environment of its own.

    It goes into your cache folder, or into $HARNESS_CACHE_DIR, where the target then finds it. The interpreter's path
    is printed.

    \b
    Example:
      harness setup dynamo && harness handoff --target dynamo
    """
    for target in targets:
        click.echo(build(target, lambda line: click.echo(line, err=True), afresh=force))
