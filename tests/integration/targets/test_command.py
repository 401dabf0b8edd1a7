import json
import os
import shlex
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import harness
from harness.cli import cli
from harness.conformance.cases import load_cells
from harness.conformance.result import CaseResult
from harness.events import files
from harness.events.spool import Spool
from harness.targets import program
from harness.targets.registry import find_target
from harness.util.package_data import built_in
from harness.workload.scenario import load_scenario
from tests.builders import aggregated

ROOT = Path(__file__).parents[3]
CHAT, HANDOFF, ADAPTER = (str(ROOT / "examples" / name) for name in ("chat.jsonl", "handoff.yaml", "adapter.py"))
HEADER = """echo '{"format": "harness.events", "version": 1, "observes": {"arrived": [], "terminal": []}}'"""
ARRIVAL = """echo '{"t_ms": 0, "kind": "arrived", "request": "request_1"}'"""
WHOLE_LOG = f"{shlex.quote(sys.executable)} -S {shlex.quote(ADAPTER)}"


def shell(*script):
    return "command:" + shlex.join(["sh", "-c", "\n".join(script)])


def replay(target, *flags, source=CHAT):
    return CliRunner().invoke(cli, ["replay", source, "--target", target, *flags])


@pytest.fixture
def pipe(tmp_path):
    """Reading it ends only when every process that has it open is gone."""
    os.mkfifo(tmp_path / "pipe")
    return tmp_path / "pipe"


def test_the_example_adapter_conforms():
    verdict = harness.compare(CHAT, target=f"command:{WHOLE_LOG}", against="offline")
    assert verdict.ok, verdict
    assert "toy 1.0" in verdict.render()


def test_the_summaries_have_the_version(tmp_path):
    result = replay(f"command:{WHOLE_LOG}", "--report-json", str(tmp_path / "summary.json"))
    assert result.stdout.splitlines()[0].endswith(", version 1.0")
    assert json.loads((tmp_path / "summary.json").read_text())["target_version"] == "1.0"


def test_a_refusal_is_bad_input():
    result = replay(f"command:{WHOLE_LOG}", source=HANDOFF)
    assert (result.exit_code, result.stderr.endswith("refused the spec: the toy server has no handoff\n")) == (2, True)


@pytest.mark.parametrize("case", ["workloads/graph", "faults/kill-decode"])
def test_our_own_replay_is_such_a_program(case):
    target = find_target(f"command:{shlex.quote(sys.executable)} -m harness replay - --events -")
    cell = load_cells(built_in("fixtures") / f"{case}.case.yaml")[0]
    trial = CaseResult(cell, "command", target.run(cell.scenario))
    trial.judge()
    assert (trial.failures, trial.not_observable) == ([], None)
    assert "at the exact level" in trial.notes[-1]


@pytest.fixture
def every_log_is_long(monkeypatch):
    monkeypatch.setattr(files, "LONG", 2)
    monkeypatch.setattr(program, "_HELD_BYTES", 0)


@pytest.mark.parametrize("ending", ["exit 0", "exit 1"])
def test_a_log_that_stays_on_disk_is_the_same_log(request, ending):
    ends = [f"""echo '{{"t_ms": 1, "kind": "terminal", "request": "{n}", "reason": "é"}}'; sleep 0.02""" for n in "abc"]
    target, scenario = find_target(shell(HEADER, ARRIVAL, *ends, ending)), load_scenario(CHAT)
    short = target.run(scenario)
    request.getfixturevalue("every_log_is_long")
    long = target.run(scenario)
    assert isinstance(long.events, Spool)
    assert (long.header, list(long.events)) == (short.header, short.events)


def test_a_bad_line_of_a_log_on_disk_is_named(every_log_is_long):
    result = replay(shell(HEADER, *[f"{ARRIVAL}; sleep 0.02"] * 4, """echo '{"t_ms": "x", "kind": "stalled"}'"""))
    assert "its output:6: t_ms: expected a number" in result.stderr


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        (f"{WHOLE_LOG}; exit 7", "ended with status 7"),
        ("exit 2", "ended with status 2"),
        ("kill -KILL $$", "was killed by signal 9"),
        ("exit 0", "wrote no valid event log: its output: empty"),
        ("exit 1", "wrote no valid event log"),
        (r"printf '\377\000'", "its output:1: not a line of JSON"),
        (f"""{HEADER}; echo '{{"t_ms": 0, "kind": "nap"}}'""", "its output:2: kind"),
        (f"""{HEADER}; printf '{{"t_ms": 0, "kind": "%s"}}' token""", 'missing, in {"t_ms": 0, "kind": "token"}'),
        ("yes", "more than any log of this spec"),
    ],
)
def test_a_crash_or_garbage_gives_3_and_the_end_of_the_error_output(script, complaint):
    result = replay(shell(r"seq 20000 >&2; printf 'last\033 words\n' >&2", script))
    assert result.exit_code == 3
    assert complaint in result.stderr
    assert result.stderr.endswith("  20000\n  last? words\n")
    assert len(result.stderr) < 5000


@pytest.mark.parametrize(
    ("target", "status", "complaint"),
    [("command:./no-such", 3, "cannot run ./no-such"), ("command:", 2, "needs a program"), ("command:'", 2, "split")],
)
def test_a_bad_command_is_explained(target, status, complaint):
    result = replay(target)
    assert (result.exit_code, complaint in result.stderr) == (status, True)


@pytest.mark.parametrize("script", ["sleep 999", "exec >&- 2>&-; sleep 999", "trap '' TERM INT; yes >&2"])
def test_a_silent_hang_ends_at_the_timeout(script):
    result = replay(shell(script), "--target-timeout", "0.1")
    assert (result.exit_code, "did not end within the timeout of 0.1 s" in result.stderr) == (3, True)


@pytest.mark.parametrize(
    ("script", "output_tokens", "complaint"),
    [
        ("sleep 999", 50, "wrote no event for 77 s"),
        ("sleep 999", 50_000, "wrote no event for 300 s"),
        ("yes still waiting", 50, "wrote no event for 77 s"),
        (f"{HEADER}; while :; do {ARRIVAL}; done", 50, "did not end within the timeout of 185 s"),
    ],
)
def test_without_a_timeout_no_program_keeps_us_waiting(script, output_tokens, complaint, monkeypatch):
    """On this clock, 10 s pass between two readings."""
    monkeypatch.setattr(program, "time", SimpleNamespace(monotonic=count(step=10).__next__))
    monkeypatch.setattr(program, "_POLL_S", 0 if "sleep" in script else 600)
    scenario = load_scenario(aggregated([(0, 1000, output_tokens), (5000, 1000, output_tokens)]))
    try:
        reason = find_target(shell(script)).run(scenario).events[-1]["reason"]
    except harness.TargetError as error:
        reason = str(error)
    assert complaint in reason


@pytest.mark.parametrize("seconds", [float("nan"), float("inf"), -1, 0, "5", True])
def test_python_refuses_the_timeouts_that_the_command_line_does(seconds):
    with pytest.raises(harness.InputError, match="`target_timeout` must be a number of seconds above 0"):
        harness.replay(CHAT, target="command:true", target_timeout=seconds)


def test_a_hang_after_some_events_is_a_stall():
    result = replay(shell(HEADER, ARRIVAL, """printf '{"half'""", "sleep 999"), "--target-timeout", "2")
    assert result.exit_code == 1
    assert "[no-stall]: the target stalled with [request_1] unfinished" in result.stderr


def test_an_exception_half_way_is_quoted():
    result = replay(shell(HEADER, ARRIVAL, "echo $((6 * 7))nd key >&2; exit 1"))
    assert (result.exit_code, "[no-stall]" in result.stderr, "42nd key" in result.stderr) == (1, True, True)


@pytest.mark.parametrize("kinds", ["arrived|terminal|first_token", "arrived", "terminal"])
def test_a_log_without_arrivals_or_ends_is_no_result(kinds):
    drop = f"""tail -n +2 | grep -Ev '"kind": "({kinds})"' || true"""
    assert (
        replay(shell("""echo '{"format": "harness.events", "version": 1}'""", f"{WHOLE_LOG} | {drop}")).exit_code == 1
    )


def test_a_program_is_held_to_the_set_up_that_it_leaves_out():
    result = replay(shell(f"{WHOLE_LOG} | grep -v '\"request_24\"'"))
    assert result.exit_code == 1, result.output


def test_what_a_program_leaves_behind_is_not_waited_for_and_is_ended(pipe):
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert replay(shell(f"exec 3>{pipe}", "sleep 999 & yes >&2 &", WHOLE_LOG)).exit_code == 0
    os.set_blocking(reader, True)
    with open(reader) as stream:
        assert stream.read() == ""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_program_and_its_children_end_with_the_harness(pipe, number, status):
    target = shell("trap '' INT TERM HUP", f"exec 3>{pipe}", "sleep 999 &", "echo up >&3", "sleep 999")
    with (
        subprocess.Popen(
            [sys.executable, "-m", "harness", "replay", CHAT, "--target", target],
            # A run in the background inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
        pipe.open() as stream,
    ):
        assert stream.readline() == "up\n"
        process.send_signal(number)
        assert (process.wait(), stream.read()) == (status, "")


PLUGIN = """
import os
import harness

def run(spec):
    os.system("echo chatter")
    yield {"format": "harness.events", "version": 1, "target_version": "2.5"}
    if spec["topology"]["kind"] != "aggregated":
        raise harness.UnsupportedError("no handoff")
    if spec["topology"]["workers"]["initial_workers"] > 1:
        raise SystemExit("one worker too many")
    for request in spec["requests"]:
        yield {"t_ms": 0, "kind": "arrived", "request": request["id"]}
        yield {"t_ms": 0, "kind": "terminal", "request": request["id"], "status": "rejected", "output_length": 0}
"""


def test_a_target_registered_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "my_target.py").write_text(PLUGIN)
    (info := tmp_path / "my_target-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-target\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[replay_harness.targets]\nmine = my_target:run\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    summary = harness.replay(CHAT, target="mine").summary
    assert (summary["target"], summary["target_version"], summary["rejected_requests"]) == ("mine", "2.5", 24)
    with pytest.raises(harness.UnsupportedError, match="mine refused the spec: no handoff"):
        harness.replay(HANDOFF, target="mine")
    with pytest.raises(harness.TargetError, match="SystemExit: one worker too many"):
        harness.replay(CHAT, target="mine", num_workers=2)
    with pytest.raises(harness.InputError, match="Did you mean 'mine'"):
        find_target("mines")


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ([], {None: 64}),
        (["--extra-engine-args", '{"engine_type": "sglang"}'], {None: 1}),
        (["--prefill-engine-args", "{}", "--decode-engine-args", '{"max_num_seqs": 4}'], {"prefill": 64, "decode": 64}),
    ],
)
def test_a_program_is_told_the_defaults_of_the_engine(tmp_path, flags, sizes):
    given = tmp_path / "given.json"
    replay(shell(f"cat > {shlex.quote(str(given))}"), *flags)
    printed = json.loads(replay("offline", *flags, "--print-spec").stdout)
    engine = json.loads(given.read_text())["engine"]
    assert engine == printed["engine"]
    assert {pool: engine.get(pool, engine)["rank"]["block_size"] for pool in sizes} == sizes
    assert load_scenario(printed).warnings == ()


def test_a_stray_line_is_quoted():
    assert "'starting up'" in replay(shell("echo starting up")).stderr


@pytest.mark.parametrize("command_name", [["replay"], ["compare", "--against", "offline"]])
@pytest.mark.parametrize(
    ("script", "first_finding", "quoted"),
    [
        (f"{WHOLE_LOG}; echo $((6 * 7))nd key >&2; exit 1", "no-stall", "42nd key"),
        (f"{WHOLE_LOG}; exit 1", "no-stall", "status 1"),
        (f"""{WHOLE_LOG} | sed '1s/}}$/, "max_sim_time_ms": 5}}/'""", "set-up-as-specified", "max_sim_time_ms"),
        (
            f"""{WHOLE_LOG} | sed '1s/}}$/, "pools": {{"agg": {{"engine_type": "sglang"}}}}}}/'""",
            "set-up-as-specified",
            "pools.agg.engine_type",
        ),
        (f"""{WHOLE_LOG} | sed 's/"input_length": /&1/'""", "request-as-specified", "input_length"),
        (f"""{WHOLE_LOG} | sed 's/"output_length": /&1/'""", "output-bounded", "asked for"),
        (f"""{WHOLE_LOG} | sed 's/"status", //; s/"status": "completed", //'""", "ends-shown", "terminal.status"),
    ],
    ids=["crash", "silent crash", "time limit", "engine", "prompt", "output", "no status"],
)
def test_the_spec_and_the_exit_status_outrank_the_log(command_name, script, first_finding, quoted):
    result = CliRunner().invoke(cli, [*command_name, CHAT, "--target", shell(script)])
    finding = result.output.partition("\n\n[")[2]
    assert (result.exit_code, finding.partition("]")[0], quoted in finding) == (1, first_finding, True), result.output


def test_a_program_that_refuses_what_the_replayer_serves_gives_no_result():
    refuse = """/"kind": "first_token"/d; s/"completed", "output_length": [0-9]*/"rejected", "output_length": 0/"""
    result = replay(shell(f"{WHOLE_LOG} | sed '{refuse}'"))
    assert (result.exit_code, "[nothing-served]" in result.stderr) == (1, True)
