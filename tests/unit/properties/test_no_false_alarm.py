"""The replayer's logs keep the invariants under every rule set, however they are captured and read."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.checks import check
from harness.events import files
from harness.events.files import open_log, write_log
from harness.events.log import EventLog
from harness.events.normalize import normalize
from harness.replayer.header import specified
from harness.replayer.run import simulate
from harness.report.from_log import result_from_log
from harness.report.rows import rows
from harness.rule_sets import RULE_SETS
from harness.testing.faults import seeded_faults
from harness.testing.strategies import seeded_spec
from harness.workload.scenario import load_scenario
from tests.oracles.parity.support import seeded

SET_UPS = [
    pytest.param(rules, topology, id=f"{rules.name}-{rules.engine_type}-{topology}")
    for rules in RULE_SETS
    for topology in ("aggregated", "disaggregated")[: 2 if rules.handoff else 1]
]


def outcome(verdict):
    return [(f.rule, f.request, f.message) for f in verdict.findings], {d.rule for d in verdict.known_defects}


@pytest.mark.parametrize(("rules", "topology"), SET_UPS)
@seeded(12)
@given(seed=st.integers(0, 2**32), faults=st.booleans(), captured=st.booleans())
def test_a_replay_breaks_no_invariant(tmp_path_factory, rules, topology, seed, faults, captured):
    spec = seeded_spec(seed, rules.engine_type, topology, 12, rules=rules.name)
    scenario = load_scenario(seeded_faults(seed, spec) if faults else spec).capturing(tokens=captured, blocks=captured)
    run = simulate(scenario, log=True)
    findings, defects = outcome(check(run.log))
    assert findings == []

    # As a target's log is judged: with the spec in its header, normalized, and from a file that is read in parts.
    path = tmp_path_factory.getbasetemp() / "replayed.jsonl"
    write_log(normalize(EventLog(run.log.header | {"specified": specified(scenario)}, run.log.events)), path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "LONG", 1)
        patch.setattr("harness.checks.history.PART_BYTES", 1)
        assert outcome(check(open_log(path))) == ([], defects)

    if captured:
        assert list(rows(result_from_log(scenario, run.log, 0.0))) == list(rows(run))
