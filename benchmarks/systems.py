"""Run the cases on these systems, and write the table of docs/systems.md: python benchmarks/systems.py [SYSTEM...].

With no name it runs all that have no report yet. The table has a row for each report in the folder.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from harness.conformance.report.model import FORMAT, Report, read_report
from harness.conformance.report.table import markdown
from harness.targets.environments import built_python
from harness.targets.table import TARGETS

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "systems.md"

# Each system's target, and the name under which `harness setup` builds its interpreter, if the target does not find it.
SYSTEMS = {
    **{name: (name, None) for name in TARGETS},
    "transformers": ("python:examples/transformers_adapter.py", "vllm-scheduler"),
    "sched-sim": ("python:examples/sched_sim_adapter.py", None),
}


def run(name: str, report: Path) -> None:
    target, environment = SYSTEMS[name]
    words = ["--conformance", f"--conformance-target={target}", "--conformance-known=builtin"]
    if environment:
        python = built_python(environment) or sys.exit(f"{name} needs `harness setup {environment}`")
        words.append(f"--conformance-target-python={python}")
    subprocess.run([sys.executable, "-m", "pytest", *words, f"--conformance-report={report}"], cwd=ROOT, check=False)


def table(reports: list[Path]) -> str:
    systems = [system for path in reports for system in read_report(str(path)).systems]
    text = markdown(Report(format=FORMAT, version=1, systems=systems))
    # Paths of this machine would tell a reader nothing.
    text = re.sub(r" '?--conformance-(report|failures)[= ][^\s`]+", "", text)
    for target, environment in SYSTEMS.values():
        if environment:
            text = re.sub(rf"({re.escape(target)} \S+-python=)[^\s`]+", rf"\1$(harness setup {environment})", text)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", metavar="SYSTEM", help=f"among {', '.join(SYSTEMS)}")
    parser.add_argument("--reports", type=Path, default=ROOT / ".ci/cache/reports", help="the folder of SYSTEM.json")
    parser.add_argument("--no-run", action="store_true", help="only write the table")
    options = parser.parse_args()
    if unknown := set(options.systems) - set(SYSTEMS):
        parser.error(f"no such system: {', '.join(sorted(unknown))}")
    reports = {name: options.reports.resolve() / f"{name}.json" for name in SYSTEMS}
    for name in [] if options.no_run else options.systems or [n for n in SYSTEMS if not reports[n].exists()]:
        run(name, reports[name])
    others = sorted(set(options.reports.resolve().glob("*.json")) - set(reports.values()))
    text = table([*filter(Path.exists, reports.values()), *others])
    page = re.sub(r"(?s)(<!-- table -->\n).*(<!-- end -->)", lambda m: f"{m[1]}\n{text}\n{m[2]}", PAGE.read_text())
    PAGE.write_text(page)
    print(text)


if __name__ == "__main__":
    main()
