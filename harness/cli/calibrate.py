"""`harness calibrate`."""

from typing import Any

import click

from harness.cli.flags import AGGREGATED, DISAGGREGATED, HARDWARE, ROUTING, RULES, InSections, flags_of
from harness.cli.output import refuse_clashes, warn
from harness.spec.trace_formats import RECORDINGS
from harness.util.files import write_encoded, write_json


@click.command("calibrate", cls=InSections, epilog=f"LOG is one of these: an event log, {RECORDINGS}.")
@click.argument("log", metavar="LOG")
@flags_of(RULES, HARDWARE, AGGREGATED, DISAGGREGATED, ROUTING)
@click.option("--trace-run", type=click.IntRange(min=1), metavar="N", help="Fit only this run of a file of several.")
@click.option(
    "--replay-concurrency",
    type=click.IntRange(min=1),
    metavar="N",
    help="The closed loop of a run without start times.",
)
@click.option("-o", "--output", metavar="FILE", help="Write the fit, for a timing model of the type `file` to name.")
@click.option("--report-json", metavar="FILE", help="Write the model, its errors and the warnings.")
@click.option("--report-jsonl", metavar="FILE", help="Write the predicted row of each request, by the recording's id.")
def command(log: str, output: str | None, report_json: str | None, report_jsonl: str | None, **flags: Any) -> None:
    """Fit a timing model to the first half of a recorded run, and report its error on the later half.

    Give the recorded server's own settings as engine flags: only times are fitted, so a wrong batch limit or cache size
    distorts the model. Needs the `calibrate` extra (SciPy). The exit status is 0 however large the error is.

    \b
    Example:
      harness calibrate profile_export.jsonl --extra-engine-args '{"max_num_seqs": 128}' -o timing.json
    """
    from harness.report.rows import json_lines
    from harness.tools.calibrate.report import as_json, render
    from harness.tools.calibrate.run import calibrate

    outputs = [path for path in (output, report_json, report_jsonl) if path is not None]
    settings = [value for flag, value in flags.items() if value and flag.endswith(("_args", "_config"))]
    refuse_clashes((log, *settings), outputs)
    calibration = calibrate(log, **flags)
    report = as_json(calibration)
    for path, document in ((output, report["timing_model"]), (report_json, report)):
        if path is not None:
            write_json(path, document)
    if report_jsonl is not None:
        write_encoded(report_jsonl, json_lines(calibration.result))
    click.echo(render(calibration), err="-" in outputs)
    warn(calibration.warnings)
