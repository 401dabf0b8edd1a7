"""Every lying server and program fails under default settings, and its honest twin passes.

`listed` lies are those that the checks were written against. `new` ones were thought up without reading the checks.
Lies of one workload share a twin.
"""

import pytest

import harness
from harness.targets.http.driver import Lateness
from tests.oracles.liars import program, program_lies, server_lies
from tests.oracles.liars.server import Habits, serving
from tests.oracles.liars.workloads import WORKLOADS


def lies(table):
    origins = {"listed": table.LISTED, "new": table.NEW}
    return [pytest.param(lie, id=f"{origin}-{lie.name}") for origin, rows in origins.items() for lie in rows]


def twins(table):
    return list(dict.fromkeys(lie.twin for lie in table.LISTED + table.NEW))


def twin_id(twin):
    workload, variety, _ = twin
    if isinstance(variety, Habits):
        return f"{workload}-omits-zero" if variety.omits_zero else workload
    return f"{workload}-{variety}"


def compare(workload, target, level):
    return harness.compare(WORKLOADS[workload], target=target, against="offline", level=level)


def judge_server(twin, bends):
    workload, habits, level = twin
    with serving(WORKLOADS[workload], habits, bends) as (server, url):
        return server, compare(workload, url, level)


def overlaps(run):
    kinds = [event["kind"] for event in run.events if event["kind"] in ("arrived", "terminal")]
    return "arrived arrived" in " ".join(kinds)


@pytest.mark.parametrize("lie", lies(server_lies))
def test_lying_server_fails(lie, monkeypatch):
    # On a busy host a lie about time would get no verdict. That is no pass either, but it would prove nothing here.
    monkeypatch.setattr(Lateness, "header", lambda _: {})
    server, verdict = judge_server(lie.twin, lie.bends)
    assert server.lied, "the lie was never told"
    assert not verdict.ok, f"{lie.says}\n{verdict.render()}"
    assert verdict.findings or not lie.provable, f"{lie.says}\n{verdict.render()}"


@pytest.mark.parametrize("twin", twins(server_lies), ids=twin_id)
def test_honest_server_passes(twin):
    server, verdict = judge_server(twin, {})
    assert server.overlapped
    assert not verdict.findings, verdict.render()
    # A busy host may leave times undecided, which blames nobody.
    assert verdict.ok or (twin[-1] == "timing" and verdict.undecided), verdict.render()


@pytest.mark.parametrize("variety", server_lies.SOUND)
def test_unusual_but_sound_server_passes(variety):
    server, verdict = judge_server(server_lies.SOUND[variety], {})
    assert server.overlapped
    assert verdict.ok, verdict.render()


@pytest.mark.parametrize("lie", lies(program_lies))
def test_lying_program_fails(lie, tmp_path):
    workload, variety, level = lie.twin
    run = program.prepare(WORKLOADS[workload], variety, tmp_path, **lie.bends)
    assert run != program.prepare(WORKLOADS[workload], variety, tmp_path), "the lie was never told"
    try:
        verdict = compare(workload, program.command(run, tmp_path / "run.json"), level)
    except harness.TargetError:
        verdict = None  # exit status 3: the log was refused
    assert (tmp_path / "run.played").exists(), "the lie was never told"
    assert verdict is None or verdict.findings, f"{lie.says}\n{verdict.render()}"


@pytest.mark.parametrize("twin", twins(program_lies), ids=twin_id)
def test_honest_program_passes(twin, tmp_path):
    workload, variety, level = twin
    run = program.prepare(WORKLOADS[workload], variety, tmp_path)
    assert overlaps(run)
    verdict = compare(workload, program.command(run, tmp_path / "run.json"), level)
    assert verdict.ok, verdict.render()
