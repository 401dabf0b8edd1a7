"""Every interleaving of one handoff, and proof that the search can fail."""

from pathlib import Path

import pytest

from harness.handoff import coordinator
from harness.handoff.coordinator import GOOD_OUTCOMES, TRANSITIONS, Coordinator
from harness.handoff.protocol import Action, Fact, Order, Outcome, Phase
from tests.unit.handoff.diagram import mermaid
from tests.unit.handoff.explorer import explore, explored, require_no_cycle
from tests.unit.handoff.model import Violation

DOCS = (Path(__file__).parents[3] / "docs" / "handoff.md").read_text()
every_order = pytest.mark.parametrize("order", Order)


@every_order
def test_every_interleaving_is_safe_and_ends_with_nothing_held(order):
    graph = explored(order)
    ends = [world for world, following in graph.items() if not following]
    assert all(world.settled for world in ends)
    assert {"activated" in world.past for world in ends} == {True, False}


@every_order
def test_the_search_reaches_every_state_and_every_answer(order):
    minds = {world.mind for world in explored(order) if world.mind}
    # The source leaves the session in the step in which its coordinator is done.
    assert {mind.phase for mind in minds} == set(Phase) - {Phase.SUCCEEDED, Phase.CANCELED}
    answers = {(mind.actions[number], outcome) for mind in minds for number, (outcome, _) in mind.outcomes}
    for action in set(Action) - {Action.COMPLETE}:
        assert (action, GOOD_OUTCOMES[action][0]) in answers
        assert ((action, Outcome.FAILED) in answers) == (not action.startswith("Cancel"))


def one_cell_changed(table):
    """Each row lost, leading one state too far, or with its action left out or added."""
    phases = list(Phase)
    for key, (phase, action) in table.items():
        yield key, None
        yield key, (phases[(phases.index(phase) + 1) % len(phases)], action)
        yield key, (phase, None if action else Action.RELEASE_SOURCE)


@every_order
def test_a_mistake_in_any_row_of_the_table_is_caught(order, monkeypatch):
    table, survivors = TRANSITIONS[order], []
    for key, step in one_cell_changed(table):
        changed = {row: value for row, value in (table | {key: step}).items() if value}
        monkeypatch.setitem(TRANSITIONS, order, changed)
        try:
            explore(order)
        except Violation:
            continue
        survivors.append((key, step))
    assert not survivors


def releases_before_activation(monkeypatch, order):
    step = (Phase.RELEASING, Action.RELEASE_SOURCE)
    monkeypatch.setitem(TRANSITIONS[order], (Phase.TRANSFERRING, Fact.TRANSFER_COMPLETED), step)


def forgets_to_cancel(action):
    return lambda monkeypatch, order: monkeypatch.delitem(coordinator._UNDO, action)


def takes_one_side_for_the_other(monkeypatch, order):
    monkeypatch.setitem(coordinator._CLEARS, Action.CANCEL_SOURCE, Action.CANCEL_DESTINATION)


def ignores_timeouts(monkeypatch, order):
    on_fact = Coordinator.on_fact
    monkeypatch.setattr(
        Coordinator, "on_fact", lambda self, fact: [] if fact is Fact.TIMED_OUT else on_fact(self, fact)
    )


def forgets_facts(monkeypatch, order):
    on_fact = Coordinator.on_fact

    def forgetful(self, fact):
        issued, self.facts = on_fact(self, fact), ()
        return issued

    monkeypatch.setattr(Coordinator, "on_fact", forgetful)


def stops_twice(monkeypatch, order):
    monkeypatch.setattr(coordinator, "_OFF_PATH", coordinator._DONE)


@every_order
@pytest.mark.parametrize(
    ("mutate", "rule"),
    [
        (releases_before_activation, "no release before activation"),
        (forgets_to_cancel(Action.SUBMIT_PREFILL), "the source is clear at Complete"),
        (forgets_to_cancel(Action.RESERVE_DESTINATION), "a canceled destination is clear"),
        (takes_one_side_for_the_other, "no state is stuck"),
        (ignores_timeouts, "a stopped handoff does not go on"),
        (forgets_facts, "only an early fact or a failed cancel is refused"),
        (stops_twice, "each action is issued once|only an early fact"),
    ],
)
def test_a_faulty_coordinator_is_caught_by_the_right_rule(order, mutate, rule, monkeypatch):
    mutate(monkeypatch, order)
    with pytest.raises(Violation, match=f"broken: ({rule})"):
        explore(order)


def test_a_run_that_could_go_on_for_ever_is_caught():
    with pytest.raises(Violation, match="no state comes back"):
        require_no_cycle({"a": ["b"], "b": ["c", "a"], "c": []})


def test_the_docs_show_the_table():
    assert f"```mermaid\n{mermaid()}\n```" in DOCS, f"docs/handoff.md must show:\n{mermaid()}"


@every_order
def test_the_docs_count_the_states(order):
    graph = explored(order)
    row = f"| `{order}` | {len(graph):,} | {sum(map(len, graph.values())):,} |"
    assert row in DOCS, f"docs/handoff.md must have the row {row}"
