"""`harness view`."""

import click

from harness.checks.compare.logs import Level, default_level, judge_stored, standard_of
from harness.checks.invariants import check
from harness.cli.judging import level_option
from harness.cli.output import refuse_clashes
from harness.errors import InputError
from harness.events.files import open_log
from harness.util.files import write_atomically
from harness.util.gc_pause import gc_paused
from harness.util.text import display_name
from harness.view.page import page
from harness.view.perfetto import trace_lines


@click.command("view")
@click.argument("log")
@click.argument("other", required=False)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    help="Where to write the page; - is standard output. A name that ends in .json gives a Perfetto trace.",
)
@level_option
@gc_paused()
def command(
    log: str,
    other: str | None,
    output: str,
    level: Level | None,
    relative_tolerance: float | None,
    absolute_tolerance_ms: float | None,
) -> None:
    """Draw an event log as one HTML page that works offline, or as a Perfetto trace.

    Two logs stand side by side, opened at the first divergence that `harness diff` names at the same level.

    Exit status: 0 the file was written, whatever it shows; 2 a log is unreadable.

    \b
    Examples:
      harness view events.jsonl -o run.html
      harness view offline.jsonl live.jsonl -o diff.html
    """
    paths = [log] if other is None else [log, other]
    standard = standard_of(level, relative_tolerance, absolute_tolerance_ms)
    if standard and other is None:
        raise InputError("a level or a tolerance needs a second log to compare with")
    if paths == ["-", "-"]:
        raise InputError("only one of the two logs can come from standard input")
    refuse_clashes(paths, [output])
    logs, names = [open_log(log)], [display_name(path) for path in paths]
    if other is None:
        verdict = check(logs[0])
    else:
        logs.append(open_log(other, like=logs[0]))
        if names[0] == names[1]:
            names = [f"{names[0]} (first)", f"{names[1]} (second)"]
        verdict = judge_stored(logs[0], logs[1], standard or default_level(*logs), (names[0], names[1]))
    is_trace = output.lower().endswith(".json")
    with write_atomically(output) as stream:
        stream.writelines(trace_lines(logs, names, verdict) if is_trace else [page(logs, names, verdict)])
    if output != "-":
        click.echo(f"Wrote {output}. Open it {'at https://ui.perfetto.dev' if is_trace else 'in a browser'}.")
