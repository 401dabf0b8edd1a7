"""`--rules`, for the commands that make their own specs."""

import click

from harness.rule_sets import rows_of, rule_set_names


def _known(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    try:
        rows_of(name)
    except LookupError as error:
        raise click.BadParameter(str(error)) from None
    return name


rules_option = click.option(
    "--rules",
    metavar="NAME",
    callback=_known,
    help=f"Whose scheduling to follow: {', '.join(rule_set_names())}. Default: the target's, else the engine type's.",
)
