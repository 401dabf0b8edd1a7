"""Arguments and options that several commands share."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

from harness.spec.foreign import FOREIGN_FLAGS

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
    ("--replay-concurrency", int, "N", "Keep N sessions in flight, and ignore their start times."),
    ("--arrival-speedup-ratio", float, "RATIO", "Divide arrival times and waits by this. Default: 1."),
    (
        "--trace-format",
        str,
        "FORMAT",
        "mooncake, mooncake-delta, agentic_mooncake, applied_compute_agentic, dynamo, azure, burstgpt, vidur, "
        "qwen-bailian, aiperf or vllm-bench. Default: by content.",
    ),
    ("--trace-block-size", int, "TOKENS", "Tokens that one hash id stands for. Default: 512."),
    ("--trace-time-unit", str, "s|ms|us|ns", "Unit of the trace's timestamps. Default: the format's own."),
    ("--trace-start-seconds", float, "SECONDS", "Leave out what starts in the trace's first SECONDS."),
    ("--trace-duration-seconds", float, "SECONDS", "Use only what starts in this long a window of the trace."),
    ("--trace-shared-prefix-ratio", float, "SHARE", "applied_compute_agentic: what a group's first prompts share."),
    ("--trace-num-prefix-groups", int, "N", "applied_compute_agentic: how many such groups."),
    ("--session-metadata", bool, "on|off", "Label requests with session and turn. Default: where Dynamo does."),
    ("--input-tokens", int, "TOKENS", "Synthetic workload, in place of INPUT: the length of each prompt."),
    ("--output-tokens", int, "TOKENS", "Synthetic: the length of each output."),
    ("--request-count", int, "N", "Synthetic: the number of sessions."),
    ("--arrival-interval-ms", float, "MS", "Synthetic: start sessions this far apart."),
    ("--request-rate", float, "RATE", "Synthetic: start this many sessions a second, at random (Poisson)."),
    ("--arrival-seed", int, "N", "Synthetic: the seed of those starts. Default: 42."),
    ("--turns-per-session", int, "N", "Synthetic: turns in each session. Default: 1."),
    ("--inter-turn-delay-ms", float, "MS", "Synthetic: the wait after a turn. Default: 0."),
    ("--shared-prefix-ratio", float, "SHARE", "Synthetic: the share of a prompt that its group has in common."),
    ("--num-prefix-groups", int, "N", "Synthetic: how many such groups."),
    ("--max-requests", int, "N", "Use only the first N requests."),
    ("--max-sim-time-seconds", float, "SECONDS", "Stop at this simulated time."),
    ("--sla-ttft-ms", float, "MS", "Goodput bound on the time to first token."),
    ("--sla-itl-ms", float, "MS", "Goodput bound on a request's mean gap between tokens."),
    ("--sla-e2e-ms", float, "MS", "Goodput bound on end-to-end latency, in place of the other two."),
)


def scenario_options(command: F) -> F:
    """Add INPUT, passed as `source`, and the flags of `load_scenario`."""
    return click.argument("source", metavar="INPUT", nargs=-1)(scenario_flags(command))


def scenario_flags(command: F) -> F:
    for flag, kind, metavar, text in reversed(_SCENARIO_FLAGS):
        command = click.option(flag, type=kind, metavar=metavar, help=text)(command)
    for name in FOREIGN_FLAGS:
        command = click.option("--" + name.replace("_", "-"), hidden=True)(command)
    return command


def engine_flags(command: F) -> F:
    """Add only the flags that describe the workers and their router."""
    for flag, kind, metavar, text in reversed(_SCENARIO_FLAGS):
        if flag.endswith(("-workers", "-engine-args")) or flag.startswith(("--router-", "--model-name")):
            command = click.option(flag, type=kind, metavar=metavar, help=text)(command)
    return command


def target_options(command: F) -> F:
    """Add `target`, `target_python` and `target_timeout`."""
    command = click.option(
        "--target-timeout",
        type=float,
        callback=checked_seconds,
        metavar="SECONDS",
        help="Give up on a target after this long.",
    )(command)
    command = click.option("--target-python", metavar="PATH", help="The interpreter that has Dynamo.")(command)
    return click.option(
        "--target",
        default="offline",
        show_default=True,
        metavar="TARGET",
        help="What runs the input: offline, live, an outside system by its name, a server's URL, or command:PROGRAM.",
    )(command)


def checked_seconds(_context: click.Context, _parameter: click.Parameter, value: float | None) -> float | None:
    # click's FloatRange lets NaN through, and the system's timers overflow on weeks.
    if value is not None and not 0 < value <= 1e6:
        raise click.BadParameter("must be above 0 and at most 1,000,000")
    return value


def scenario_from(source: tuple[str, ...], flags: Mapping[str, Any]) -> "Scenario":
    """Load the scenario, and print its warnings to standard error."""
    from harness.workload.scenario import load_scenario

    scenario = load_scenario(source, **flags)
    for warning in scenario.warnings:
        click.echo(f"warning: {warning}", err=True)
    return scenario
