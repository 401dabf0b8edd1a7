"""`harness setup`."""

import click

from harness.targets.environments import build
from harness.targets.table import EARLIER_VERSIONS, RECIPES

_NAMES = ", ".join(RECIPES)
_EARLIER = " ".join(f"`{recipe.name}` is an earlier version, for --target-python." for recipe in EARLIER_VERSIONS)


@click.command(epilog=f"A TARGET is one of {_NAMES}. Those of one system share an environment. {_EARLIER}")
@click.argument("targets", metavar="TARGET...", nargs=-1, required=True, type=click.Choice(RECIPES))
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
