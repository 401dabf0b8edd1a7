"""The options of the commands that spread their work over cores or machines."""

import re

import click

from harness.cli.options import F
from harness.errors import InputError

_MAX_JOBS = 1024
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[\w:.%]+\]):\d{1,5}")


def pool_options(command: F) -> F:
    """Add `jobs` and `cluster`."""
    command = click.option(
        "--cluster", metavar="ADDRESS", help="Run on the Dask cluster whose scheduler is here, as in tcp://host:8786."
    )(command)
    return click.option(
        "-j", "--jobs", type=click.IntRange(1, _MAX_JOBS), metavar="N", help="Local processes. Default: one a core."
    )(command)


def check_pool_options(jobs: int | None, cluster: str | None) -> None:
    if cluster is not None and jobs is not None:
        raise InputError("--jobs counts local processes; with --cluster, each thread of a Dask worker runs one")
    # Given less, Dask would choose a host, or start a cluster of its own.
    if cluster is not None and not _ADDRESS.fullmatch(cluster):
        raise InputError("--cluster needs a host and a port, as in tcp://host:8786")
