"""`harness replay`."""

import gc
import json
from typing import TYPE_CHECKING, Any

import click

from harness.cli import OWN_PROCESS
from harness.cli.flags import InSections, scenario_flags, scenario_from, source_argument
from harness.cli.options import target_options
from harness.cli.output import ProgressLine, refuse_clashes, warn
from harness.errors import InputError
from harness.util.files import write_atomically, write_encoded, write_json
from harness.util.gc_pause import gc_paused
from harness.util.target_names import target_label

if TYPE_CHECKING:
    from harness.api import Replay
    from harness.workload.request import Scenario


@click.command("replay", cls=InSections)
@source_argument
@scenario_flags
@target_options
@click.option("--report-json", metavar="FILE", help="Write the summary, with Dynamo's keys.")
@click.option("--report-jsonl", metavar="FILE", help="Write one row for each request.")
@click.option("--report-lifecycle", metavar="FILE", help="Write what scaling did to the workers. Offline only.")
@click.option("--events", metavar="FILE", help="Write the event log.")
@click.option("--placement-state", metavar="FILE", help="Write the router's state at the end or the time limit.")
@click.option("--print-spec", is_flag=True, help="Print a self-contained spec of this run instead of running it.")
@gc_paused()
def command(
    source: tuple[str, ...],
    target: str,
    target_python: str | None,
    target_timeout: float | None,
    report_json: str | None,
    report_jsonl: str | None,
    report_lifecycle: str | None,
    events: str | None,
    placement_state: str | None,
    print_spec: bool,
    **flags: Any,
) -> None:
    """Run INPUT, a spec or a trace, and print the summary.

    A Dynamo request trace may be several files. A synthetic workload needs no INPUT.

    A FILE or INPUT of - is standard output or input; the summary then goes to standard error.

    \b
    Example:
      harness replay trace.jsonl --num-workers 8 --sla-ttft-ms 2000 --report-jsonl requests.jsonl
    """
    from harness.api import Replay, run
    from harness.replayer.run import simulate_into
    from harness.targets.base import TargetOptions
    from harness.workload.scenario import spelled_out

    paths = report_json, report_jsonl, report_lifecycle, events, placement_state
    outputs = [path for path in paths if path is not None]
    refuse_clashes(source, outputs)
    if placement_state is not None and target != "offline":
        raise InputError(f"--placement-state needs the offline target; {target_label(target)} does not show its router")
    if report_lifecycle is not None and target != "offline":
        raise InputError("--report-lifecycle needs the offline target; --events has the transitions of any target")
    wanted = {"capture_per_request": report_jsonl, "capture_planner_details": report_lifecycle}
    flags |= {flag: True for flag, path in wanted.items() if path is not None}
    options = TargetOptions(target_python, target_timeout)
    scenario = scenario_from(source, flags, target, options=options)
    if print_spec:
        if outputs:
            raise InputError("--print-spec runs nothing, so there is no report or log to write")
        click.echo(_spec_text(spelled_out(scenario)))
        return
    if report_lifecycle is not None and scenario.spec.adapters.scaling.provider == "none":
        warn(["--report-lifecycle: the report is empty without scaling"])
    if target == "offline":
        given = {"--target-python": target_python, "--target-timeout": target_timeout}
        warn([f"{flag}: has no effect on the offline target" for flag, value in given.items() if value is not None])
    with ProgressLine("requests") as progress:
        if target == "offline" and events is not None:
            with write_atomically(events) as stream:
                replay = Replay(simulate_into(stream, scenario, progress), target)
        else:
            replay = run(scenario, target, options, progress=progress)
    _write(replay, report_json, report_jsonl, None if target == "offline" else events)
    if report_lifecycle is not None:
        write_json(report_lifecycle, {"version": 1, "lifecycle_operations": replay.lifecycle_operations})
    if placement_state is not None:
        write_json(placement_state, {"version": 1, "pools": replay.placement_state})
    warn(replay.warnings[len(scenario.warnings) :])
    click.echo(str(replay), err="-" in outputs)
    if target != "offline":
        _judge(replay, scenario)
    elif click.get_current_context().obj is OWN_PROCESS:
        _never_free(replay)


def _never_free(replay: "Replay") -> None:
    """Keep the run alive until exit: freeing it object by object is slow."""
    cycle: list[object] = [replay]
    cycle.append(cycle)
    gc.freeze()


def _spec_text(spec: dict[str, Any]) -> str:
    """Format a spec as indented JSON, but with each request on one line."""
    requests = ",\n".join(f"    {json.dumps(request)}" for request in spec["requests"])
    rest = json.dumps({key: value for key, value in spec.items() if key != "requests"}, indent=2).removesuffix("\n}")
    return f'{rest},\n  "requests": [\n{requests}\n  ]\n}}'


def _write(replay: "Replay", report_json: str | None, report_jsonl: str | None, events: str | None) -> None:
    if report_json is not None:
        write_json(report_json, replay.summary)
    if report_jsonl is not None:
        from harness.api import row_lines

        write_encoded(report_jsonl, row_lines(replay))
    if events is not None:
        from harness.events.files import write_log

        write_log(replay.log, events)


def _judge(replay: "Replay", scenario: "Scenario") -> None:
    """Check a target's log, so that the summary of one that stalled or lost requests does not pass for a result."""
    from harness.checks.alone import check_alone
    from harness.checks.history import History
    from harness.replayer.run import simulate

    history = History(replay.log)
    verdict = check_alone(history, lambda: [record.status for record in simulate(scenario).records])
    if verdict.findings:
        click.echo(f"\n{verdict.render()}", err=True)
        raise SystemExit(1)
    if not history.sees("arrived"):
        click.echo("\nFAIL: the summary is empty, because the log has no `arrived` events", err=True)
        raise SystemExit(1)
    warn([f"reuse is unknown: {verdict.undecided}"] if verdict.undecided else [])
