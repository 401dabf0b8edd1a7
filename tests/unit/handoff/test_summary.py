import json
import shlex
from dataclasses import replace

import pytest
from click.testing import CliRunner

import harness
from harness.checks.handoff_summary import fixture, flat, judge_handoff
from harness.checks.history import HANDOFF_KINDS
from harness.cli import cli
from harness.events.log import observed
from harness.rule_sets import RULE_SETS
from harness.targets.live.target import LiveTarget
from harness.targets.offline import OfflineTarget
from tests.builders import DYNAMO
from tests.oracles.parity.support import needs_dynamo
from tests.unit.checks.logs import restrict

every_engine = pytest.mark.parametrize("engine", ["vllm", "sglang"])
every_mode = pytest.mark.parametrize("mode", ["full_prompt", "destination_missing"])

OPENINGS = {
    "vllm": ("SourceFirst", ["SourceHeld", "DestinationAccepted", "DestinationReserved"]),
    "sglang": ("DestinationFirst", ["DestinationAccepted", "DestinationReserved", "SourceHeld"]),
}
OPENINGS["trtllm"] = OPENINGS["vllm"]
REPEATED = "repeated_activation_hashes_after_activation"


def valid_summary(engine):
    order, opening = OPENINGS[engine]
    return {
        "engine_type": engine,
        "order": order,
        "lifecycle": [*opening, "DestinationActivated", "SourceReleased", "Completed"],
        "source_output_tokens": 1,
        "destination_output_tokens": 2,
        "completed_requests": 1,
        "destination_stored": {"before_activation": 0, "on_activation": 2, REPEATED: 0},
        "source_drained": True,
        "destination_drained": True,
        "driver_drained": True,
    }


def run(*arguments):
    return CliRunner().invoke(cli, ["handoff", *arguments], catch_exceptions=False)


@every_engine
@every_mode
def test_json_is_the_summary_alone(engine, mode):
    result = run("--engine-type", engine, "--timing-mode", mode, "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (0, valid_summary(engine))
    assert result.stderr.startswith("PASS")


@every_mode
@pytest.mark.parametrize("rules", [rules for rules in RULE_SETS if rules.handoff], ids=lambda rules: rules.name)
def test_every_rule_set_gives_its_engines_summary(rules, mode):
    report = harness.handoff_summary(rules.engine_type, mode, rules=rules.name)
    assert report, report.verdict
    assert report.summary == valid_summary(rules.engine_type)


@every_mode
@pytest.mark.parametrize(
    ("engine", "times"),
    [
        ("vllm", [0.016623, 8.016623, 8.01663, 8.016637999999999]),
        ("sglang", [0.01663, 8.01663, 8.016637, 8.016644999999999]),
    ],
)
def test_the_fixture_has_dynamos_times(engine, times, mode):
    events = harness.replay(fixture(engine, mode), rules=DYNAMO).log.events
    assert [e["t_ms"] for e in events if e["kind"] in ("source_held", "destination_activated", "token")] == times


@every_engine
@every_mode
@pytest.mark.parametrize("rules", [DYNAMO, None])
def test_live_runs_with_each_side_first_where_there_is_a_rendezvous(engine, mode, rules, monkeypatch):
    firsts, run_live = [], LiveTarget.run

    def spy(self, scenario):
        firsts.append(scenario.spec.topology.rendezvous_first)
        return run_live(self, scenario)

    monkeypatch.setattr(LiveTarget, "run", spy)
    report = harness.handoff_summary(engine, mode, rules=rules, target="live")
    assert report, report.verdict
    assert (report.summary, firsts) == (valid_summary(engine), ["source", "destination"] if rules else [None])


@needs_dynamo
@every_engine
def test_what_a_target_cannot_show_is_null_and_not_passed(engine):
    report = harness.handoff_summary(engine, "full_prompt", target="dynamo-offline")
    assert report, report.verdict
    unseen = {name for name, value in flat(report.summary) if value is None}
    assert {"lifecycle", "source_drained", "destination_stored.on_activation"} <= unseen
    assert unseen <= report.verdict.not_observable.keys() - set(report.verdict.passed)
    assert f"{len(unseen)} of the summary's 12 fields are not observable" in str(report.verdict).splitlines()[0]
    assert report.summary["order"] == OPENINGS[engine][0]


def test_without_options_it_shows_every_combination():
    result = run()
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1].split() == [
        "engine_type",
        "vllm",
        "vllm",
        "sglang",
        "sglang",
        "trtllm",
        "trtllm",
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--engine-type", "trtllm", "--rules", DYNAMO], "trtllm has no handoff"),
        (["--json"], "needs --engine-type and --timing-mode"),
        (["--timing-mode", "full"], "destination_missing"),
        (["--target", "life"], "Did you mean 'live'"),
    ],
)
def test_bad_input_is_exit_2(arguments, words):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


@pytest.mark.parametrize(("engine", "mode"), [("vlm", "full_prompt"), ("vllm", "full")])
def test_the_function_refuses_unknown_names(engine, mode):
    with pytest.raises(harness.InputError):
        harness.handoff_summary(engine, mode)


# Faulty targets: the fixture's own log, with one thing wrong.

GOOD = harness.replay(fixture("vllm", "full_prompt"), rules=DYNAMO).log


def place(events, kind, **fields):
    return next(at for at, event in enumerate(events) if event.items() >= {"kind": kind, **fields}.items())


def changed(kind, where=None, **fields):
    return lambda events: events[place(events, kind, **(where or {}))].update(fields)


def dropped(kind, **where):
    return lambda events: events.pop(place(events, kind, **where))


def put_before(anchor, kind, *, keep=False, **where):
    def spoil(events):
        at = place(events, kind, **where)
        event = events[at] if keep else events.pop(at)
        to = place(events, anchor)
        events.insert(to, event | {"t_ms": events[to]["t_ms"]})

    return spoil


def spoiled(spoil):
    events = [dict(event) for event in GOOD.events]
    spoil(events)
    return replace(GOOD, events=events)


@pytest.mark.parametrize(
    ("field", "spoil"),
    [
        ("order", put_before("source_held", "destination_reserved")),
        ("lifecycle", put_before("destination_activated", "source_released")),
        ("lifecycle", put_before("terminal", "handoff_completed", keep=True)),
        ("lifecycle", changed("handoff_completed", outcome="canceled")),
        ("source_output_tokens", changed("source_held", output_length=2)),
        ("destination_output_tokens", dropped("token", index=1)),
        ("completed_requests", changed("terminal", status="failed")),
        ("destination_stored.before_activation", put_before("transfer_completed", "kv_stored", pool="decode")),
        ("destination_stored.on_activation", dropped("kv_stored", pool="decode")),
        ("destination_stored.on_activation", changed("kv_stored", {"pool": "decode"}, blocks=[0])),
        (f"destination_stored.{REPEATED}", put_before("terminal", "kv_stored", keep=True, pool="decode")),
        ("source_drained", changed("worker_final", {"pool": "prefill"}, used_blocks=2)),
        ("destination_drained", changed("worker_final", {"pool": "decode"}, requests=["fixture"])),
        ("destination_drained", dropped("worker_final", pool="decode")),
        ("driver_drained", dropped("handoff_completed")),
    ],
)
def test_each_field_can_fail_even_in_the_second_run_alone(field, spoil):
    report = judge_handoff({"first": GOOD, "second": spoiled(spoil)}, GOOD)
    assert not report
    assert (field, "second") in {(finding.rule, finding.log) for finding in report.verdict.findings}
    assert field not in report.verdict.passed
    assert dict(flat(report.summary))[field] != dict(flat(valid_summary("vllm")))[field]


def test_a_target_that_shows_no_handoff_does_not_pass():
    seen = {kind: fields for kind, fields in observed(GOOD).items() if kind not in HANDOFF_KINDS}
    report = judge_handoff({"target": restrict(GOOD, seen)}, GOOD)
    assert [finding.rule for finding in report.verdict.findings] == ["nothing-checked"]
    assert report.summary["completed_requests"] == 1


def test_a_target_that_runs_the_wrong_engine_fails():
    sglang = harness.replay(fixture("sglang", "full_prompt"), rules=DYNAMO).log
    findings = judge_handoff({"target": GOOD}, sglang).verdict.findings
    assert [finding.rule for finding in findings] == ["engine_type", "order", "lifecycle"]


def test_a_failure_is_exit_1_with_a_command_that_reproduces_it(monkeypatch):
    monkeypatch.setattr(OfflineTarget, "run", lambda self, scenario: spoiled(dropped("source_released")))
    result = run("--engine-type", "vllm", "--timing-mode", "full_prompt", "--rules", DYNAMO)
    assert (result.exit_code, "[lifecycle]" in result.stdout) == (1, True)
    _, _, *again = shlex.split(result.stdout.splitlines()[-1].removeprefix("Reproduce: "))
    assert run(*again).stdout == result.stdout


def test_a_declared_field_that_an_event_lacks_is_a_finding():
    events = [{name: value for name, value in event.items() if name != "status"} for event in GOOD.events]
    report = judge_handoff({"target": replace(GOOD, events=events)}, GOOD)
    assert [finding.rule for finding in report.verdict.findings] == ["ends-shown", "as-declared"]
    assert report.summary["completed_requests"] is None
