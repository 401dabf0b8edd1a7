"""What is generated, and what a search makes of a target's answers."""

import time
from collections import Counter

import pytest

from harness.errors import TargetError, UnsupportedError
from harness.testing.generating import FEATURES, OVERSIZE, SOUND_SPECS, SearchSpace, clusters_of, draw
from harness.tools.hunt import search as searching
from harness.tools.hunt.oracle import Comparison, abnormal_outcomes
from harness.tools.hunt.reporting import coverage
from harness.tools.hunt.search import Plan, search
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO
from tests.oracles.faulty import HONEST

EVERYTHING = SearchSpace(clusters_of(None), FEATURES)


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(searching, "BATCH", 8)


def searched(target, batches=1, **more):
    return search(Plan(Comparison(target), seed=0), time.time() + 600, batches=batches, **more)


def test_specs_are_valid_and_have_every_feature():
    seen = Counter()
    for number in range(260):
        drawn = draw(0, number // 2, EVERYTHING if number % 2 else SearchSpace(clusters_of(DYNAMO), FEATURES))
        load_scenario(drawn.spec)
        seen.update(drawn.features)
    assert seen.keys() == {*map(str, clusters_of(None)), *FEATURES, OVERSIZE}


def test_the_first_specs_can_be_served():
    for number in range(SOUND_SPECS):
        scenario = load_scenario(draw(3, number, EVERYTHING).spec)
        assert scenario.spec.faults or all(outcome.endswith("deadlock") for outcome in abnormal_outcomes(scenario))


def test_a_spec_follows_from_its_seed_and_number():
    assert draw(1, 5, EVERYTHING) == draw(1, 5, EVERYTHING)
    assert draw(1, 5, EVERYTHING) not in (draw(2, 5, EVERYTHING), draw(1, 6, EVERYTHING))


def test_a_server_gets_no_setting_that_it_would_have_to_match():
    scope = SearchSpace(clusters_of(None)[:1], ("sessions",), real_clock=True, fixed_set_up=True)
    specs = [draw(0, number, scope).spec for number in range(SOUND_SPECS, SOUND_SPECS + 20)]
    assert len({str(spec["engine"]) for spec in specs}) == 1
    assert not any("hash_ids" in row or "input_token_ids" in row for spec in specs for row in spec["requests"])


def test_an_honest_target_passes_with_a_list_of_what_was_covered():
    plan, tally = searched("honest", batches=3)
    assert (tally.failure, tally.judged) == (None, len(clusters_of(None)) + len(FEATURES) + 24)
    report = coverage(plan, tally, 1.0)
    assert report.startswith(f"PASS: judged {tally.judged} of {tally.judged} specs")
    assert f"faults {tally.features['faults']}," in " ".join(report.split())
    assert "Not covered: oversized requests." in report


def test_what_a_target_refuses_is_not_generated_again(add_target):
    def picky(scenario):
        if scenario.spec.faults or scenario.spec.pools[0].rank.backend == "sglang":
            raise UnsupportedError("not here")
        return HONEST.run(scenario)

    plan, tally = searched(add_target("picky", picky), batches=3)
    assert tally.unsupported == ["sglang aggregated", "sglang disaggregated", "faults", "aggregated faults"]
    assert tally.refusals == {"not here": 2 + 3 + 3}
    report = coverage(plan, tally, 1.0)
    assert report.startswith(f"PASS: judged {tally.judged} of {tally.judged + 8} specs")
    assert "- 8: not here" in report


def test_a_real_clock_gets_one_request_at_a_time(add_target):
    specs = []

    def on_a_real_clock(scenario):
        specs.append(scenario.spec)
        log = HONEST.run(scenario)
        log.header["clock"] = "real"
        return log

    searched(add_target("real", on_a_real_clock), batches=2)
    later = specs[len(clusters_of(None)) :]
    assert len(later) > 16
    assert {(s.max_in_flight, s.max_sim_time_ms, s.adapters.scaling.provider) for s in later} == {(1, None, "none")}


def test_a_crash_on_some_specs_is_a_finding_and_on_all_an_error(add_target):
    def crashing_above(most):
        def run(scenario):
            if len(scenario.requests) > most:
                raise TargetError("it broke")
            return HONEST.run(scenario)

        return run

    assert searched(add_target("frail", crashing_above(2)))[1].failure.finding.rule == "target-error"
    with pytest.raises(TargetError, match="it broke"):
        searched(add_target("broken", crashing_above(0)))
