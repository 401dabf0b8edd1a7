"""What the commands share in writing: warnings, and care not to overwrite what they read."""

import os
from collections.abc import Sequence

import click

from harness.errors import InputError
from harness.inputs import announce_outputs, note_read
from harness.words import printable

_WARNINGS_SHOWN = 10


def warn(warnings: Sequence[str]) -> None:
    for warning in warnings[:_WARNINGS_SHOWN]:
        click.echo(f"warning: {printable(warning)}", err=True)
    if len(warnings) > _WARNINGS_SHOWN:
        click.echo(f"warning: and {len(warnings) - _WARNINGS_SHOWN:,} more", err=True)


def refuse_clashes(inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Call it before the work. It also covers every file that the command has read or goes on to read."""
    taken = {os.path.realpath(path) for path in inputs if path != "-"}
    for path in outputs:
        place = path if path == "-" else os.path.realpath(path)
        if place in taken and place != os.devnull:
            raise InputError(f"{path} is named twice, so one use would overwrite the other")
        taken.add(place)
    announce_outputs(outputs)
    for path in inputs:
        note_read(path)
