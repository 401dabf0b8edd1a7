"""Arguments and options that several commands share."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from harness.workload.request import Scenario

F = TypeVar("F", bound=Callable[..., Any])

# No flag has a default here: one that is not given must leave a spec's own value alone.
_SCENARIO_FLAGS: tuple[tuple[str, type, str, str], ...] = (
    ("--num-workers", int, "N", "Aggregated workers. Default: 1."),
    ("--extra-engine-args", str, "JSON", "Dynamo's engine arguments for aggregated workers, or a file of them."),
    ("--prefill-engine-args", str, "JSON", "The same for prefill workers. With the next, it disaggregates the run."),
    ("--decode-engine-args", str, "JSON", "The same for decode workers."),
    ("--num-prefill-workers", int, "N", "Prefill workers. Default: 1."),
    ("--num-decode-workers", int, "N", "Decode workers. Default: 1."),
    ("--router-mode", str, "MODE", "How requests are placed. round_robin, the default, or kv_router."),
    ("--router-config", str, "JSON", "The KV router's settings, as in Dynamo's KvRouterConfig, or a file of them."),
    ("--router-policy-config", str, "FILE", "Several queues for the KV router, in YAML."),
    ("--model-name", str, "NAME", "Which of that file's `models` applies."),
    ("--planner-config", str, "JSON", "Scale the pools with Dynamo's planner rules; '{}' for its defaults."),
    ("--replay-concurrency", int, "N", "Keep N requests in flight, and ignore arrival times."),
    ("--arrival-speedup-ratio", float, "RATIO", "Divide arrival times by this. Default: 1."),
    ("--trace-format", str, "FORMAT", "Only mooncake, the default, is supported."),
    ("--trace-block-size", int, "TOKENS", "Tokens that one hash id stands for. Default: 512."),
    ("--trace-time-unit", str, "s|ms|us|ns", "Unit of the trace's timestamps. Default: ms."),
    ("--max-requests", int, "N", "Use only the first N requests."),
    ("--max-sim-time-seconds", float, "SECONDS", "Stop at this simulated time."),
    ("--sla-ttft-ms", float, "MS", "Goodput bound on the time to first token."),
    ("--sla-itl-ms", float, "MS", "Goodput bound on a request's mean gap between tokens."),
    ("--sla-e2e-ms", float, "MS", "Goodput bound on end-to-end latency, in place of the other two."),
)


def scenario_options(command: F) -> F:
    """Add INPUT, passed as `source`, and the flags of `load_scenario`."""
    return click.argument("source", metavar="INPUT")(scenario_flags(command))


def scenario_flags(command: F) -> F:
    for flag, kind, metavar, text in reversed(_SCENARIO_FLAGS):
        command = click.option(flag, type=kind, metavar=metavar, help=text)(command)
    return command


def target_options(command: F) -> F:
    """Add `target`, `target_python` and `target_timeout`."""
    command = click.option(
        "--target-timeout",
        type=float,
        callback=_seconds,
        metavar="SECONDS",
        help="Give up on a target after this long.",
    )(command)
    command = click.option("--target-python", metavar="PATH", help="The interpreter that has Dynamo.")(command)
    return click.option(
        "--target",
        default="offline",
        show_default=True,
        metavar="TARGET",
        help="What runs the input: offline, live or dynamo-offline.",
    )(command)


def _seconds(_context: click.Context, _parameter: click.Parameter, value: float | None) -> float | None:
    # click's FloatRange lets NaN through, and the system's timers overflow on weeks.
    if value is not None and not 0 < value <= 1e6:
        raise click.BadParameter("must be above 0 and at most 1,000,000")
    return value


def scenario_from(source: str, flags: Mapping[str, Any]) -> "Scenario":
    """Load the scenario, and print its warnings to standard error."""
    from harness.workload.scenario import load_scenario

    scenario = load_scenario(source, **flags)
    for warning in scenario.warnings:
        click.echo(f"warning: {warning}", err=True)
    return scenario
