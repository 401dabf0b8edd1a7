"""INPUT and the flags that describe a run, in the sections in which `--help` shows them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from harness.cli.options import RULES_HELP, F
from harness.cli.output import warn
from harness.spec.flags import FOREIGN_FLAGS
from harness.spec.trace_formats import FORMATS, formats_with

if TYPE_CHECKING:
    from harness.workload.request import Scenario


class _Switch:
    """In place of a type: the flag takes no value."""


class Section(NamedTuple):
    title: str
    flags: tuple[tuple[str, type, str, str], ...]
    """Name, type, metavar and help. None has a default: one that is not given must leave a spec's own value alone."""


RULES = Section(
    "Rule set",
    (("--rules", str, "NAME", RULES_HELP),),
)
HARDWARE = Section(
    "Model and GPU",
    (
        (
            "--model",
            str,
            "NAME_OR_PATH",
            "A config.json, its folder, a hub name, or a built-in model such as llama-3.1-70b. With the GPU it gives "
            "pass times, the cache's size and the engine's limits. Default: llama-3.1-8b.",
        ),
        (
            "--gpu",
            str,
            "NAME",
            "h100 (the default), h200, b200, a100, l40s, l4, rtx-4090, rtx-pro-6000, or a data sheet as JSON: "
            "memory_gb, bandwidth_gb_s and tflops.",
        ),
        ("--tensor-parallel-size", int, "N", "GPUs that share each copy of the model. Default: 1."),
    ),
)
AGGREGATED = Section(
    "Workers",
    (
        ("--num-workers", int, "N", "Aggregated workers. Default: 1."),
        (
            "--extra-engine-args",
            str,
            "JSON",
            "Their engine arguments, or a file of them. The main ones, and their defaults: engine_type vllm, "
            "num_gpu_blocks 16384, max_num_batched_tokens 8192, max_model_len null; block_size, max_num_seqs and "
            "async_scheduling as in the rule set.",
        ),
    ),
)
DISAGGREGATED = Section(
    "Disaggregated workers",
    (
        ("--prefill-engine-args", str, "JSON", "Engine arguments of prefill workers, or a file of them."),
        ("--decode-engine-args", str, "JSON", "The same for decode workers. Giving both disaggregates the run."),
        ("--num-prefill-workers", int, "N", "Prefill workers. Default: 1."),
        ("--num-decode-workers", int, "N", "Decode workers. Default: 1."),
    ),
)
ROUTING = Section(
    "Routing",
    (
        ("--router-mode", str, "MODE", "How requests are placed: round_robin, the default, or kv_router."),
        ("--router-config", str, "JSON", "The KV router's settings, as in Dynamo's KvRouterConfig, or a file of them."),
        ("--router-policy-config", str, "FILE", "Several queues for the KV router, in YAML."),
        ("--kv-event-lag-ms", float, "MS", "How late the KV router hears of each change to a cache. Default: 0."),
        ("--model-name", str, "NAME", "Which of that file's `models` applies. A server's goes in its URL."),
    ),
)
SCALING = Section(
    "Scaling",
    (("--planner-config", str, "JSON", "Scale the pools with Dynamo's planner rules; '{}' for its defaults."),),
)
LOAD = Section(
    "Load",
    (
        ("--replay-concurrency", int, "N", "Keep N sessions in flight, and ignore their start times."),
        ("--arrival-speedup-ratio", float, "RATIO", "Divide arrival times and waits by this. Default: 1."),
        ("--max-requests", int, "N", "Use only the first N requests."),
        ("--max-sim-time-seconds", float, "SECONDS", "Stop at this simulated time."),
        ("--ignore-eos", _Switch, "", "Requests set ignore_eos, as load generators do. It changes what SGLang admits."),
        ("--session-metadata", bool, "on|off", "Label requests with session and turn. Default: where Dynamo does."),
    ),
)
TRACE = Section(
    "Reading a trace",
    (
        ("--trace-format", str, "FORMAT", f"{', '.join(FORMATS)}. Default: detected from the content."),
        ("--trace-block-size", int, "TOKENS", "Tokens that one hash id stands for. Default: what the rows imply."),
        ("--trace-time-unit", str, "s|ms|us|ns", "Unit of the trace's timestamps. Default: the format's own."),
        ("--trace-delay-unit", str, "s|ms|us|ns", "Unit of its waits between turns. Default: the format's own."),
        ("--trace-start-seconds", float, "SECONDS", "Leave out what starts in the trace's first SECONDS."),
        ("--trace-duration-seconds", float, "SECONDS", "Use only what starts in this long a window of the trace."),
        ("--trace-run", int, "N", "Which run of a result file that holds several, counting from 1."),
        (
            "--trace-shared-prefix-ratio",
            float,
            "SHARE",
            "The share of a session's first prompt that its group has in common. Needs --trace-num-prefix-groups. "
            f"Formats: {formats_with('shared_prefix_ratio')}.",
        ),
        ("--trace-num-prefix-groups", int, "N", "How many such groups. Sessions join them in turn."),
    ),
)
SYNTHETIC = Section(
    "A synthetic workload, in place of INPUT",
    (
        ("--input-tokens", int, "TOKENS", "The length of each prompt."),
        ("--output-tokens", int, "TOKENS", "The length of each output."),
        ("--request-count", int, "N", "The number of sessions."),
        ("--arrival-interval-ms", float, "MS", "Start sessions this far apart."),
        ("--request-rate", float, "RATE", "Start this many sessions a second, at random (Poisson)."),
        ("--arrival-seed", int, "N", "The seed of those starts. Default: 42."),
        ("--turns-per-session", int, "N", "Turns in each session. Default: 1."),
        ("--inter-turn-delay-ms", float, "MS", "The wait after a turn. Default: 0."),
        ("--shared-prefix-ratio", float, "SHARE", "The share of a prompt that its group has in common."),
        ("--num-prefix-groups", int, "N", "How many such groups."),
    ),
)
SLA = Section(
    "SLA",
    (
        ("--sla-ttft-ms", float, "MS", "Bound on the time to first token."),
        ("--sla-itl-ms", float, "MS", "Bound on a request's mean gap between tokens (TPOT)."),
        ("--sla-e2e-ms", float, "MS", "Bound on end-to-end latency, in place of the other two."),
    ),
)

_SERVER_SETTINGS = {
    "--api-key": "A server's key goes in the variable HARNESS_API_KEY.",
}

source_argument = click.argument("source", metavar="[INPUT]", nargs=-1)


class _Flag(click.Option):
    def __init__(self, *arguments: Any, section: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section


class InSections(click.Command):
    """Its help lists its own options first, and then the flags by section."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            name = error.option_name
            if advice := _where_it_goes(name):
                raise click.NoSuchOption(name, f"No such option {name!r}. {advice}", ctx=ctx) from None
            # click would suggest the hidden flags too, which are there only to be refused.
            options = (option for option in self.get_params(ctx) if isinstance(option, click.Option))
            flags = [flag for option in options if not option.hidden for flag in option.opts]
            raise click.NoSuchOption(name, possibilities=flags, ctx=ctx) from None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: defaultdict[str, list[tuple[str, str]]] = defaultdict(list, Options=[])
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections[getattr(parameter, "section", "Options")].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def _where_it_goes(flag: str) -> str | None:
    """Say where a flag that the user knows from a server or its clients goes here."""
    from harness.spec.dynamo_args import EngineArgs
    from harness.spec.loading.documents import VLLM_NAMES

    key = flag.lstrip("-").replace("-", "_")
    key = VLLM_NAMES.get(key, key)
    if key in EngineArgs.model_fields:
        return f"""Use the engine arguments: --extra-engine-args '{{"{key}": ...}}'"""
    return _SERVER_SETTINGS.get(flag)


def flags_of(*sections: Section) -> Callable[[F], F]:
    def add(command: F) -> F:
        for title, flags in reversed(sections):
            for flag, kind, metavar, text in reversed(flags):
                takes: dict[str, Any] = {"type": kind, "metavar": metavar}
                if kind is _Switch:
                    takes = {"is_flag": True, "default": None}
                command = click.option(flag, cls=_Flag, section=title, help=text, **takes)(command)
        return command

    return add


def scenario_flags(command: F) -> F:
    """Add every flag of `load_scenario`."""
    for name in FOREIGN_FLAGS:
        command = click.option("--" + name.replace("_", "-"), hidden=True)(command)
    return flags_of(RULES, HARDWARE, AGGREGATED, DISAGGREGATED, ROUTING, SCALING, LOAD, SLA, TRACE, SYNTHETIC)(command)


def scenario_from(source: tuple[str, ...], flags: Mapping[str, Any], *targets: str, **how: Any) -> "Scenario":
    """Load the scenario as `harness.api.load` does, and print its warnings to standard error."""
    from harness.api import load

    scenario = load(source, flags, *targets, **how)
    warn(scenario.warnings)
    return scenario
