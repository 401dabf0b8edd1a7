"""A known divergence hides what it describes, and no second bug in the same cell."""

import re

import pytest

from harness.errors import TargetError
from tests.integration.plugin.bugs import ends_late, misplaces, of, together
from tests.integration.plugin.support import case_text, finishes_twice, raises, real_clock, slower
from tests.integration.plugin.test_known import FAILED, KNOWN, known
from tests.integration.plugin.test_runs import matrix


def printed_entry(text):
    return re.search(r"^  - target: .*?reason: [^\n]*", text, re.DOTALL | re.MULTILINE)[0]


def other_finishes_twice(log):
    end = of(log, "terminal")[-1]
    log.events.insert(log.events.index(end), end)


def second_stores_nothing(log):
    log.events[:] = [event for event in log.events if (event["kind"], event.get("request")) != ("kv_stored", "warm")]


@pytest.fixture
def outcome(project):
    text = case_text(expect="{requests: [{id: warm, status: completed}]}")
    project.write("fixtures/a.case.yaml", text.replace("initial_workers: 1", "initial_workers: 2"))

    def run(change, entries=None):
        project.target("other", change)
        project.write("known.yaml", entries or "{version: 1, divergences: []}")
        result = project.run("--conformance-known=known.yaml", targets=["other"])
        return matrix(result)["other vllm -"], result.stdout.str()

    return run


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (slower, ends_late),
        (misplaces, ends_late),
        (finishes_twice, other_finishes_twice),
        (together(real_clock, misplaces), second_stores_nothing),
        (together(real_clock, finishes_twice), other_finishes_twice),
        (raises(TargetError("Traceback\nKeyError: 7")), raises(TargetError("Traceback\nIndexError: 7"))),
    ],
    ids=["later time", "time after value", "same rule", "real clock", "same rule on a real clock", "crash"],
)
def test_the_printed_entry_accepts_its_bug_and_no_second(outcome, first, second):
    entries = f"version: 1\ndivergences:\n{printed_entry(outcome(first)[1])}\n"
    assert outcome(first, entries)[0] == KNOWN
    assert outcome(together(second, first), entries)[0] == FAILED


@pytest.mark.parametrize(
    ("first", "second", "entry", "shown"),
    [
        (slower, second_stores_nothing, "rules: [exact, prompt-gets-stored]", "kv_stored"),
        (misplaces, ends_late, "rules: [exact], message_contains: worker is", "t_ms is"),
        (finishes_twice, other_finishes_twice, "rules: [ends-once, exact], message_contains: cold", "request warm"),
    ],
)
def test_an_entry_that_names_only_rules_stands_for_one_fault(outcome, first, second, entry, shown):
    entries = known(f"cells: [a], {entry}")
    assert outcome(first, entries)[0] == KNOWN
    counts, report = outcome(together(first, second), entries)
    assert counts == FAILED
    assert shown in report.partition("besides what is known")[2]


def test_a_word_from_the_events_around_a_finding_does_not_describe_it(outcome):
    assert outcome(ends_late, known("rules: [exact], message_contains: output_length"))[0] == FAILED


def test_a_consequence_alone_is_not_accepted(outcome):
    entries = known("findings: [{rule: exact, field: '*.worker'}], consequences: [{rule: exact}]")
    assert [outcome(change, entries)[0] for change in (together(misplaces, ends_late), ends_late)] == [KNOWN, FAILED]
