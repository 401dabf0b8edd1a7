"""Finds the commands in the manual, and says which of them a test cannot run."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# A command that matches is not run. If it is `harness` or `pytest`, its options are still parsed.
NOT_RUN = {
    r"^harness aiconfigurator ": "needs AIConfigurator; tests/external/real runs it",
    r"^(pip install|python -m venv|\. \S+/activate|harness setup)\b": "installs from the network",
    r"--(against|target|conformance-target)[ =](dynamo(-offline|-online)?|(vllm|sglang)-(scheduler|server))( |$)": (
        "needs a real system; tests/oracles/parity and tests/external/real run those"
    ),
    r"#prefill=": "needs a pair of servers; tests/external/real starts one",
    r"^dask |--cluster ": "needs a Dask cluster; tests/external/real starts one",
    r"^python benchmarks/": "is a benchmark",
    r"^pytest .*-n \d|^\.ci/": "is this suite",
    r"--conformance-target[ =].?(command|python|http):": "runs every built-in case; other tests run a few",
    r"^harness hunt ": "searches until its time is up; tests/integration/hunt runs short ones",
    r"--(against|target) T( |$)": "has a placeholder for a target",
    r"^(export|git) ": "is the user's own shell or repository",
}

# A command that matches is there to show a failure, and must exit with 1.
FAILS = r"examples/adapter\.py.* --level timing"

_BLOCK = re.compile(r"^ *```(?:sh|bash|shell|console)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def why_not_run(words):
    return next((reason for pattern, reason in NOT_RUN.items() if re.search(pattern, shlex.join(words))), None)


def commands_in(script):
    """The words of each command. Where lines have a prompt, the others are output."""
    prompt = "$ " if script.lstrip().startswith("$ ") else ""
    commands = []
    for line in script.replace("\\\n", " ").splitlines():
        if line.strip().startswith(prompt):
            commands.append([])
            for word in shlex.split(line.strip().removeprefix(prompt), comments=True):
                if word == "&&":
                    commands.append([])
                else:
                    commands[-1].append(word)
    return [words for words in commands if words]


def commands_of(page):
    blocks = _BLOCK.findall(page.read_text(encoding="utf-8"))
    return [words for script in blocks for words in commands_in(script)]
