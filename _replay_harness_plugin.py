"""Entry point of the pytest plugin.

pytest loads this in every run of every project in the environment. So it stands outside the package, and imports
`harness` only under `--conformance`: other runs pay nothing, and may have a `harness` module of their own.
"""

from importlib import import_module
from importlib.util import find_spec

import pytest

_PLUGIN = "harness.testing.plugin"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance", "conformance cases (replay-harness)")
    group.addoption("--conformance", action="store_true", help="Run the *.case.yaml files.")
    group.addoption(
        "--conformance-target",
        action="append",
        metavar="TARGET",
        help="Run the cases on this target; may be repeated. Default: offline and live.",
    )
    group.addoption("--conformance-target-python", metavar="PATH", help="The interpreter that has the target's system.")
    group.addoption("--conformance-builtin", action="store_true", help="Run the cases that come with replay-harness.")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.help:
        return
    if config.option.conformance:
        _require_our_package()
        config.pluginmanager.register(import_module(_PLUGIN))
        return
    for option in ("--conformance-target", "--conformance-target-python", "--conformance-builtin"):
        if config.getoption(option):
            raise pytest.UsageError(f"{option} needs --conformance")
    for argument in config.args:
        if argument.partition("::")[0].endswith(".case.yaml"):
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
