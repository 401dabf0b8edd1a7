"""What a hunt tells its user."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from textwrap import fill

from harness.checks.compare.timing import Tolerance
from harness.conformance.cases import load_cells
from harness.conformance.expectations import check_expectations
from harness.conformance.known import entry_for
from harness.conformance.places import digest_of
from harness.conformance.subject import REFERENCE
from harness.targets.registry import own_rules
from harness.testing.generating import FEATURES, OVERSIZE, RACY, can_have
from harness.tools.hunt.oracle import Comparison, Failure, places_in
from harness.tools.hunt.search import Plan, Tally
from harness.tools.hunt.servers import LOADS
from harness.tools.hunt.shrinking import Shrunk
from harness.util.formatting import counted
from harness.util.target_names import target_label

_MOST_REFUSALS = 8


def coverage(plan: Plan, tally: Tally, seconds: float) -> str:
    """Write the report of a hunt that found nothing."""
    target, against = target_label(plan.comparison.target), target_label(plan.comparison.against)
    judged = tally.judged + tally.excused
    tried = counted(judged + tally.refusals.total() + tally.no_verdict, "spec")
    extent = f"judged {judged:,} of {tried} in {seconds:.0f} s, with seed {plan.seed}"
    if tally.judged:
        agreed = f"{counted(tally.judged, 'spec')} with {counted(tally.requests, 'request')}"
        known = f", and differs only as is known on {tally.excused:,}" * bool(tally.excused)
        claim = "keeps the invariants" if plan.comparison.alone else f"agrees with {against}"
        heading = f"PASS: {extent}. {target} {claim} on {agreed}{known}"
    else:
        heading = f"NO VERDICT: {extent}, and {target} passed none"
    lines = [fill(line, 110, subsequent_indent="    ", break_on_hyphens=False) for line in _details(plan, tally)]
    return "\n".join([heading, *lines])


def _details(plan: Plan, tally: Tally) -> Iterator[str]:
    scope = plan.scope
    if tally.judged:
        clusters, features = [*map(str, plan.clusters)], [*_possible_features(plan), OVERSIZE]
        if plan.servers:
            clusters, features = [*map(str, scope.clusters)], [*LOADS, "faults"]
        rules = ", ".join(dict.fromkeys(cluster.rules.name for cluster in scope.clusters))
        yield f"Rule set: {'its own' if plan.comparison.alone else rules}."
        yield f"Clusters: {_counts(tally.features, clusters)}."
        yield f"Features: {_counts(tally.features, features)}."
        yield f"Seen in its logs: {_counts(tally.coverage, sorted(tally.coverage))}."
        yield f"Held: {counted(len(tally.held), 'rule')}."
        if unseen := sorted(tally.not_observable - tally.held):
            yield f"Never observable: {', '.join(unseen)}."
        if scope.real_clock and not plan.servers:
            yield f"Left out on a real clock: requests that overlap, {', '.join(RACY)}."
        explained = {*tally.features, *tally.unsupported, *(RACY if scope.real_clock else ())}
        if scope.fixed_set_up:
            yield "Left out for a server: shared prefixes, and all settings of the cluster."
        elif missed := [name for name in (*clusters, *features) if name not in explained]:
            yield f"Not covered: {', '.join(missed)}."
    elif tally.out_of_time and not (tally.refusals or tally.known or tally.no_verdict):
        yield "Its first run did not end in time. Raise --max-seconds, or set --target-timeout to report a hang."
    if tally.unsupported:
        yield f"Not supported: {', '.join(tally.unsupported)}."
    if tally.refusals:
        yield f"Refused: {counted(tally.refusals.total(), 'spec')}."
        yield from (f"  - {n:,}: {reason}" for reason, n in tally.refusals.most_common(_MOST_REFUSALS))
    if tally.known:
        yield "Known divergences:"
        yield from (f"  - {counted(n, 'spec')}: {place}" for place, n in tally.known.most_common())
    yield from (note for _, note in sorted(tally.defects.items()))
    if tally.no_verdict:
        yield f"No verdict: {counted(tally.no_verdict, 'spec')}, with nothing to compare or on too busy a host."


def _possible_features(plan: Plan) -> list[str]:
    return [feature for feature in FEATURES if any(can_have(cluster, feature) for cluster in plan.clusters)]


def _counts(counter: Counter[str], names: list[str]) -> str:
    return ", ".join(f"{name} {counter[name]:,}" for name in names if counter[name]) or "none"


def progress_made(shrunk: Shrunk, requests: int) -> str:
    left = counted(len(shrunk.failure.spec["requests"]), "request")
    cut = "" if shrunk.finished else " Shrinking was cut short, so a smaller case may exist."
    return f"Shrunk from {requests:,} to {left} in {counted(shrunk.runs, 'run')}.{cut}"


def suspects(comparison: Comparison) -> list[str]:
    """List the targets on which a case can fail."""
    names = dict.fromkeys(map(target_label, (comparison.target, comparison.against)))
    return [name for name in names if name != REFERENCE] or [REFERENCE]


def known_entry(comparison: Comparison, failure: Failure, case: Path) -> str | None:
    """Write the entry that accepts the failure in its case, and in specs like it."""
    if comparison.against != REFERENCE or comparison.target == REFERENCE or failure.finding.log == REFERENCE:
        return None
    (cell,) = load_cells(case)
    places = places_in(failure.verdict, cell.scenario, failure.log, target_label(comparison.target), parted=False)
    if failure.log:
        places += check_expectations(failure.log, cell.expectations).broken
    return entry_for(places, comparison.target, cell.id, digest_of(failure.log) if failure.log else None)


def rerun_command(comparison: Comparison, case: Path) -> str:
    (cell,) = load_cells(case)
    # The suite skips a case that is about other rules than the target's own.
    if (
        own_rules(*suspects(comparison), python=comparison.options.python).get(cell.engine_type, cell.rules)
        != cell.rules
    ):
        return _compare_command(comparison, case)
    words = [f"--conformance-target={name}" for name in suspects(comparison)]
    words += [f"--conformance-{setting}" for setting in _settings(comparison, "timeout")]
    words += [f"--conformance-capabilities={file}" for file in [comparison.capabilities_file] if file]
    return shlex.join(["pytest", "--conformance", *words, str(case)])


def resume_command(comparison: Comparison, spec: Path) -> str:
    return f"{_compare_command(comparison, spec)} --shrink"


def _compare_command(comparison: Comparison, source: Path) -> str:
    words = ["--target", target_label(comparison.target), "--against", target_label(comparison.against)]
    words += [f"--{setting}" for setting in _settings(comparison, "target-timeout")]
    return shlex.join(["harness", "compare", str(source), *words])


def _settings(comparison: Comparison, timeout_name: str) -> list[str]:
    standard = comparison.standard
    settings: dict[str, object] = {
        "target-python": comparison.options.python,
        timeout_name: comparison.options.timeout_s,
    }
    if isinstance(standard, Tolerance):
        settings |= {"relative-tolerance": standard.relative, "absolute-tolerance-ms": standard.absolute_ms}
    else:
        settings["level"] = standard
    return [f"{name}={value}" for name, value in settings.items() if value is not None]
