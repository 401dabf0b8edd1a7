"""A time limit, or the lack of another run to compare with, excuses no lost request."""

import json

import pytest
from click.testing import CliRunner

import harness
from harness.checks import check
from harness.cli import cli
from harness.events.log import EventLog
from harness.replayer.header import specified
from harness.workload.scenario import load_scenario
from tests.builders import aggregated
from tests.oracles.liars import program
from tests.unit.checks.logs import with_header

SPEC = aggregated([(10 * n, 8, 2) for n in range(4)])
LIMITED = SPEC | {"max_sim_time_ms": 60_000}
CUT = {"t_ms": 60_000, "kind": "time_limit", "last_active_ms": 100}


def outcomes(spec, variety, writes, folder):
    """Of `replay`, and of `check` on its log."""
    target = program.command(program.prepare(spec, variety, folder, writes=writes), folder / "run.json")
    log = str(folder / "log.jsonl")
    return [
        CliRunner().invoke(cli, arguments, input=json.dumps(spec), catch_exceptions=False)
        for arguments in (["replay", "-", "--target", target, "--events", log], ["check", log])
    ]


@pytest.mark.parametrize("variety", ["minimal", "minimal-real"])
@pytest.mark.parametrize(
    ("kept", "rule"),
    [
        (lambda event: event["request"] == "r0", "arrives-before-cut"),
        (lambda event: event["kind"] == "arrived", "nothing-checked"),
    ],
)
def test_a_time_limit_hides_no_lost_work(tmp_path, variety, kept, rule):
    def writes(run):
        run.keep(kept)
        run.events.append(CUT)

    for result in outcomes(LIMITED, variety, writes, tmp_path):
        assert (result.exit_code, f"[{rule}]" in result.output) == (1, True), result.output


def failing(*requests):
    def writes(run):
        run.keep(lambda event: event["kind"] != "first_token" or event["request"] not in requests)
        for request in requests:
            run.one("terminal", request).update(status="failed", output_length=0)

    return writes


def test_a_stored_log_of_a_program_that_served_nothing_fails(tmp_path):
    for result in outcomes(SPEC, "minimal", failing("r0", "r1", "r2", "r3"), tmp_path):
        assert (result.exit_code, "[nothing-served]" in result.output) == (1, True), result.output


def test_a_program_may_refuse_what_cannot_fit(tmp_path):
    spec = aggregated([(0, 8, 2)], max_model_len=4)
    assert [result.exit_code for result in outcomes(spec, "minimal", None, tmp_path)] == [0, 0]


def test_replay_fails_a_program_that_fails_a_request_for_no_cause(tmp_path):
    result = outcomes(SPEC, "minimal", failing("r2"), tmp_path)[0]
    assert (result.exit_code, "[server-error], request r2" in result.output) == (1, True), result.output


def test_a_turn_of_another_length_excuses_no_false_hit_elsewhere():
    spec = aggregated([(0, 8, 2), (0, 8, 2), (500, 12, 2)])
    log = with_header(harness.replay(spec).log, specified=specified(load_scenario(spec)))
    after = {"request": "r0", "trigger": "completion", "delay_ms": 0}
    log.header["waits"] = [{"request": "r1", "after": [after], "not_before_ms": 0, "added_tokens": 8}]
    log.header["specified"]["requests"][1]["input_length"] = 18
    lie = {"reused_input_tokens": 4}
    events = [e | lie if (e["kind"], e.get("request")) == ("admitted", "r2") else e for e in log.events]
    assert "false-hit" in {finding.rule for finding in check(EventLog(log.header, events)).findings}
