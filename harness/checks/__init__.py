"""Judges of event logs. They import no engine code: a checker that shared logic with it could not catch its bugs."""

from harness.checks.compare.logs import compare_logs, default_level, judge
from harness.checks.invariants import check
from harness.checks.verdict import Finding, Verdict

__all__ = ["Finding", "Verdict", "check", "compare_logs", "default_level", "judge"]
