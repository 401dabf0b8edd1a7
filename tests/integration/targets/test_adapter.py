"""Python adapters, and programs that are kept alive."""

import json
import shlex
import sys
import venv
from pathlib import Path

import pytest

import harness
from harness.adapter import Run
from harness.conformance.cases import load_cells
from harness.replayer.run import offline_log
from harness.targets.base import TargetOptions
from harness.targets.registry import find_target
from harness.util.package_data import built_in
from harness.util.target_names import target_label
from harness.workload.scenario import load_scenario, spelled_out
from tests.builders import aggregated

CHAT = Path(__file__).parents[3] / "examples/chat.jsonl"
ONE_BY_ONE = """
import os, time
import engine

CAPABILITIES = {"system_version": "2.5", "features": ("prefix caching",), "may_refuse": True}
open("starts", "a").write("x")

def main(run):
    queue, trouble = [], run.requests[0].id
    print("chatter")
    if trouble == "refuse":
        run.refuse("not that")
    for arrived, canceled in run.steps():
        queue = [request for request in queue + arrived if request.id not in canceled]
        if trouble == "hang":
            time.sleep(999)
        elif trouble == "die":
            os._exit(9)
        elif trouble == "typo":
            queue.peek()
        elif trouble == "misuse":
            run.token(object())
        elif trouble == "abort":
            engine.abort()
        elif queue and trouble != "lose":
            request = queue.pop(0)
            run.admitted(request.id)
            for _ in request.output:
                run.now += 2
                run.token(request.id)
            run.end(request.id)
"""
PROGRAM = """
import json, sys
open("starts", "a").write("x")
for line in sys.stdin:
    name = json.loads(line)["requests"][0]["id"]
    print(json.dumps({"format": "harness.events", "version": 1}))
    print(json.dumps({"t_ms": 0, "kind": "arrived", "request": name}))
    print(json.dumps({"t_ms": 0, "kind": "nap" if name == "garble" else "terminal", "request": name}))
    print(json.dumps({"exit": 0}), flush=True)
    if name == "leave":
        break
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("adapter.py").write_text(ONE_BY_ONE)
    Path("engine.py").write_text("def abort():\n    assert 6 * 7 == 41, 'the engine gave up'\n")


def named(name):
    spec = aggregated([(0, 8, 2)])
    spec["requests"][0]["id"] = name
    return load_scenario(spec)


def outcome(target, name):
    try:
        last = target.run(named(name)).events[-1]
    except harness.HarnessError as error:
        return f"{type(error).__name__}: {error}"
    return f"{last['kind']}: {last.get('reason', last.get('request'))}"


def starts():
    return len(Path("starts").read_text())


@pytest.mark.parametrize("reference", ["adapter.py", "adapter"])
def test_an_adapter_is_imported_once(reference):
    for _ in range(2):
        run = harness.replay(CHAT, target=f"python:{reference}", max_requests=5)
        assert harness.check(run.log).ok
    assert (run.summary["target_version"], starts()) == ("2.5", 1)


def test_a_changed_adapter_is_imported_again():
    harness.replay(aggregated([(0, 8, 2)]), target="python:adapter.py")
    Path("adapter.py").write_text(ONE_BY_ONE.replace("2.5", "3"))
    assert harness.replay(aggregated([(0, 8, 2)]), target="python:adapter.py").summary["target_version"] == "3"


@pytest.mark.parametrize(
    ("trouble", "kind", "quoted", "imports"),
    [
        ("refuse", "UnsupportedError", "not that", 1),
        ("lose", "stalled", "no token in", 1),
        ("hang", "stalled", "timeout of 2 s", 2),
        ("abort", "stalled", "the engine gave up", 2),
        ("die", "TargetError", "status 9", 2),
        ("typo", "TargetError", "no attribute 'peek'", 2),
        ("misuse", "TargetError", "run.token(object())", 2),
    ],
)
def test_trouble_in_one_run_spares_the_next(trouble, kind, quoted, imports):
    target = find_target("python:adapter.py", TargetOptions(timeout_s=2 if trouble == "hang" else None))
    said = outcome(target, trouble)
    assert (said.partition(":")[0], quoted in said) == (kind, True), said
    assert (outcome(find_target("python:adapter.py"), "fine"), starts()) == ("terminal: fine", imports)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import no_such_engine", "No module named 'no_such_engine'"),
        ("def main(", "SyntaxError"),
        ("", "needs a function `main(run)`"),
        ("def main(run): yield", "neither yields"),
    ],
)
def test_a_broken_adapter_is_explained(source, said):
    Path("adapter.py").write_text(source)
    with pytest.raises(harness.TargetError) as raised:
        harness.replay(aggregated([(0, 8, 2)]), target="python:adapter.py")
    assert said in str(raised.value)


def test_an_adapter_is_held_to_its_capabilities():
    with pytest.raises(harness.UnsupportedError, match=r"adapter\.py cannot run this: it supports no several workers"):
        harness.replay(CHAT, target="python:adapter.py", num_workers=2)
    Path("adapter.py").write_text(ONE_BY_ONE.replace("prefix caching", "prefix cashing"))
    with pytest.raises(harness.InputError, match=r"adapter\.py: CAPABILITIES: features\[0\]: .*prefix caching"):
        harness.replay(CHAT, target="python:adapter.py")


@pytest.mark.parametrize(
    ("target", "said"), [("python:no.py", "no such file"), ("python:", "needs a file or a module")]
)
def test_a_wrong_name_is_bad_input(target, said):
    with pytest.raises(harness.InputError, match=said):
        find_target(target)


def test_an_interpreter_without_our_packages_will_do(monkeypatch):
    venv.create("bare", symlinks=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    Path("adapter.py").write_text(
        f"from harness import Run\n{ONE_BY_ONE}\nimport sys\nCAPABILITIES['system_version'] = sys.prefix"
    )
    run = harness.replay(aggregated([(0, 8, 2)]), target="python:adapter.py", target_python="bare/bin/python")
    assert run.summary["target_version"] == str(Path("bare").absolute())


def test_on_the_wall_clock_nothing_arrives_early():
    source = ONE_BY_ONE.replace("run.now += 2", "pass").replace('print("chatter")', "run.use_wall_clock()")
    Path("adapter.py").write_text(source)
    log = harness.replay(aggregated([(0, 8, 2), (30, 8, 2)]), target="python:adapter.py").log
    assert (log.header["clock"], harness.check(log).ok) == ("real", True)


def played_cells():
    for folder in ("workloads", "engine", "vllm-async"):
        for case in sorted((built_in("fixtures") / folder).glob("*.case.yaml")):
            scenario = load_cells(case)[0].scenario
            spec = scenario.spec
            if len(spec.pools) == 1 and not scenario.is_graph and spec.max_sim_time_ms is None:
                yield case.name, scenario


def test_the_clients_and_prompts_are_the_replayers():
    """Told what the replayer's engine did, a `Run` gives the same arrivals, block names and cancels."""
    seen = set()
    for name, scenario in played_cells():
        if any(fault.kind != "cancel" for fault in scenario.spec.faults):
            continue
        expected, events = offline_log(scenario).events, []
        run = Run(json.loads(json.dumps(spelled_out(scenario))), events.append)
        script = [e for e in expected if e["kind"] in ("admitted", "preempted", "token", "terminal")]
        for _ in run.steps():
            if script:
                event = script.pop(0)
                if event["t_ms"] > run.now:
                    script.insert(0, event)
                    run.now = event["t_ms"]
                elif event["kind"] != "terminal":
                    getattr(run, event["kind"])(event["request"])
                elif event["status"] != "canceled":
                    run.end(event["request"], event["status"])
        assert clients_part(events) == clients_part(expected), name
        seen |= {"turns"} if scenario.has_turns else set()
        seen |= {"cancels"} if scenario.spec.faults else set()
        seen |= {"slots"} if scenario.spec.max_in_flight else set()
    assert seen == {"turns", "cancels", "slots"}


def clients_part(events):
    names = {}
    kept = sorted((e for e in events if e["kind"] in ("arrived", "fault")), key=lambda e: (e["request"], e["kind"]))
    return [e | {"blocks": [names.setdefault(block, len(names)) for block in e.get("blocks", ())]} for e in kept]


@pytest.mark.parametrize(("first", "imports"), [("fine", 1), ("leave", 2), ("garble", 2)])
def test_a_program_is_kept_alive_while_all_is_well(first, imports):
    Path("program.py").write_text(PROGRAM)
    target = find_target(f"keep-alive:{shlex.quote(sys.executable)} -S program.py")
    assert outcome(target, first).startswith("TargetError" if first == "garble" else "terminal")
    assert (outcome(target, "second"), starts()) == ("terminal: second", imports)


def test_a_kept_program_that_reads_nothing_cannot_block_us():
    spec = aggregated([(0, 8, 2)] * 2000)
    with pytest.raises(harness.TargetError, match="did not end within the timeout"):
        harness.replay(spec, target="keep-alive:sleep 999", target_timeout=0.2)


def test_a_kept_programs_arguments_are_hidden():
    assert target_label("keep-alive:./sim --key hunter2") == "keep-alive:./sim --key ..."
