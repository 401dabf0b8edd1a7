"""Entry point of the pytest plugin.

pytest loads this in every run of every project in the environment. So it stands outside the package, and imports
`harness` only under `--conformance`: other runs pay nothing, and may have a `harness` module of their own.
"""

from argparse import ArgumentTypeError
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

import pytest

_PLUGIN = "harness.conformance.plugin"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance", "conformance cases (replay-harness)")
    group.addoption("--conformance", action="store_true", help="Run the *.case.yaml files.")
    group.addoption(
        "--conformance-target",
        action="append",
        metavar="TARGET",
        help="Run the cases on this target: a name such as vllm-scheduler, a server's URL, or command:PROGRAM. With no "
        "path, the built-in cases run too. May be repeated. Default: offline and live.",
    )
    group.addoption(
        "--conformance-against",
        metavar="REF",
        help="What a target is compared with: another target, `golden` (its own goldens, which --snapshot-update "
        "writes) or `none` (only the invariants, and the expectations that hold for any engine). Default: offline.",
    )
    group.addoption(
        "--conformance-capabilities",
        metavar="FILE",
        help="What the target can run and report, in place of what it declares itself.",
    )
    group.addoption("--conformance-target-python", metavar="PATH", help="The interpreter that has the target's system.")
    group.addoption("--conformance-builtin", action="store_true", help="Run the cases that come with replay-harness.")
    group.addoption(
        "--conformance-rules",
        metavar="NAME",
        help="Run only the cells of this rule set. A target with rules of its own runs the cells that can follow them.",
    )
    group.addoption(
        "--conformance-timeout",
        type=_seconds,
        metavar="SECONDS",
        help="How long to wait for the target before a cell counts as stalled. Default: the target's own estimate.",
    )
    group.addoption(
        "--conformance-level",
        choices=("exact", "causal", "timing"),
        help="What a target's log and the replayer's must agree on. Default: exact on a virtual clock, else causal.",
    )
    for name, metavar in (("relative-tolerance", "SHARE"), ("absolute-tolerance-ms", "MS")):
        text = f"As `harness compare --{name}`. Implies the timing level."
        group.addoption(f"--conformance-{name}", type=float, metavar=metavar, help=text)
    group.addoption(
        "--conformance-failures",
        metavar="DIR",
        help="Where each failing cell leaves its logs and their page. Default: conformance-failures.",
    )
    group.addoption(
        "--conformance-report",
        action="append",
        metavar="FILE",
        help="Write the run as one page (.html), as data (.json) or as a table (.md). May be repeated.",
    )
    known = "Accept the failures that this known-divergences file lists; `builtin` names those of replay-harness."
    group.addoption("--conformance-known", action="append", metavar="FILE", help=f"{known} May be repeated.")
    parser.addini("conformance_known", known, type="args")


def _seconds(text: str) -> float:
    with suppress(ValueError):
        # The system's timers overflow on weeks.
        if 0 < float(text) <= 1e6:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and at most 1,000,000")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.help:
        return
    if config.option.conformance:
        _require_our_package()
        if problem := import_module("harness.util.systems").unsupported():
            raise pytest.UsageError(problem)
        config.pluginmanager.register(import_module(_PLUGIN))
        return
    for name in (
        "target",
        "against",
        "capabilities",
        "target-python",
        "builtin",
        "rules",
        "timeout",
        "known",
        "failures",
        "report",
        "level",
        "relative-tolerance",
        "absolute-tolerance-ms",
    ):
        if config.getoption(option := f"--conformance-{name}"):
            raise pytest.UsageError(f"{option} needs --conformance")
    for argument in config.args:
        if argument.partition("::")[0].lower().endswith((".case.yaml", ".case.yml")):
            raise pytest.UsageError(f"{argument} is a conformance case: add --conformance to run it")


def _require_our_package() -> None:
    try:
        find_spec(_PLUGIN)
    except ModuleNotFoundError:
        found = find_spec("harness")
        raise pytest.UsageError(
            f"--conformance needs the `harness` package of replay-harness, but {found and found.origin} hides it. "
            "Rename that, or keep its folder off sys.path (run `pytest`, not `python -m pytest`)."
        ) from None
