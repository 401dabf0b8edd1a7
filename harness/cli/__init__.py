"""The `harness` command. Each subcommand is a thin module over the Python API, imported only when it runs."""

import errno
import gc
import io
import os
import signal
import sys
from importlib import import_module

import click

from harness.errors import HarnessError, TargetError
from harness.util.files import is_unbuffered, one_command
from harness.util.systems import unsupported

# The summaries stand here so that `harness --help` imports none of the commands.
_COMMANDS = {
    "replay": "Run a spec or a trace, and print the summary.",
    "compare": "Run a spec or a trace on two targets, and judge the difference.",
    "hunt": "Search for a divergence, shrink it, and write it as a case.",
    "sweep": "Replay a grid of configurations, and name the cheapest that meets an SLA.",
    "handoff": "Run one prefill-to-decode handoff, and judge its summary.",
    "artifacts": "Record one worker's requests, output signals and KV events.",
    "check": "Hold a stored event log to the invariants.",
    "diff": "Compare two stored event logs.",
    "view": "Draw one event log, or two side by side, as a page or a Perfetto trace.",
    "combine": "Join conformance reports into one table of systems.",
    "calibrate": "Fit a timing model to a recorded run, and report its error.",
    "aiconfigurator": "Write a table of pass times from NVIDIA's AIConfigurator.",
    "validate": "Check specs, cases, traces and reports without running anything.",
    "schema": "Print a JSON Schema.",
    "init": "Give a repository its first conformance case and golden.",
    "setup": "Install Dynamo or vLLM for the targets that need them.",
}

OWN_PROCESS = object()
"""The context's `obj` when the process ends with the command, as it does not under a test runner."""

_INTERRUPTED = 130
_PIPE_CLOSED = 141
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_TEMPORARY_FOLDER = "No usable temporary directory"  # How `tempfile` reports a full disk.
_NO_MEMORY = "out of memory; use fewer requests (--max-requests) or workers, or capture no tokens and blocks"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"harness.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # As on standard error, if the terminal lacks a sign.
        try:
            if problem := unsupported():
                raise TargetError(problem)
            with one_command():
                return super().invoke(ctx)
        except HarnessError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            # click would exit with 1, which means "diverges" here.
            click.echo("interrupted", err=True)
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            _drop_output()
            ctx.exit(_PIPE_CLOSED)
        except OSError as error:
            if error.errno not in _NO_ROOM and _NO_TEMPORARY_FOLDER not in str(error):
                raise
            _drop_output()
            message = f"cannot write: {error.strerror}"
        except MemoryError:
            # Nothing can be printed until this block ends, and lets go of what the command held.
            message = _NO_MEMORY
        click.echo(f"error: {message}", err=True)
        raise SystemExit(HarnessError.exit_status)


def _drop_output() -> None:
    """Send standard output to the null device, or Python would try to flush it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="replay-harness")
def cli() -> None:
    """Show whether a live LLM serving system and its offline simulation behave the same.

    Exit status: 0 conforms; 1 diverges, stalls or breaks an invariant; 2 bad input; 3 the target could not run.

    \b
    Examples:
      harness replay trace.jsonl --num-workers 8
      harness replay --input-tokens 2000 --output-tokens 100 --request-count 50 --request-rate 4
      harness init && pytest --conformance
    """


def main() -> None:
    # Unwinding on these, as on Ctrl-C, removes draft files and stops child processes.
    for ending in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    if is_unbuffered(sys.stdout):
        sys.stdout = open(sys.stdout.fileno(), "w", 1, sys.stdout.encoding, closefd=False)  # noqa: SIM115
    # We do no linear algebra, and starting BLAS threads is a good part of importing numpy.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make tens of thousands of objects and no garbage, and the default would search them every 700.
    gc.set_threshold(50_000)
    try:
        cli(prog_name="harness", obj=OWN_PROCESS)
    except Exception as error:
        # A bug of ours. Python would exit with 1, which blames the target.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(TargetError.exit_status)
    finally:
        # Otherwise the interpreter searches a whole run's objects for cycles, only to exit.
        gc.freeze()
