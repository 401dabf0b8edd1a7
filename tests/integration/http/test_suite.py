"""The built-in cases and `harness replay` against a server whose settings are its own."""

import json

import pytest
from aiohttp import web
from click.testing import CliRunner

from harness.cli import cli
from harness.conformance.cases import load_cells
from harness.conformance.result import try_any_server
from harness.errors import UnsupportedError
from harness.targets.registry import find_target
from harness.util.package_data import built_in
from tests.builders import aggregated
from tests.integration.http.server import DONE, honest, text, usage


def broken_rules(url, case):
    cell = load_cells(built_in("fixtures") / f"{case}.case.yaml")[0]
    return {failure.rule for failure in try_any_server(cell, url, find_target(url), None).broken}


def stops_early(body, cached):
    return [text(" w", "stop"), usage(1, cached), DONE]


def errs(body, cached):
    return [text(), {"error": {"message": "worker died"}}, DONE]


@pytest.mark.parametrize("case", ["engine/eviction", "engine/prefix-reuse", "engine/prefix-caching-off"])
@pytest.mark.parametrize("script", [honest, lambda body, _: honest(body, 0)], ids=["large cache", "no cache"])
def test_another_cache_is_no_fault(serve, case, script):
    assert broken_rules(serve(script).url, case) == set()


@pytest.mark.parametrize("case", ["limits/max-model-len", "limits/prompt-never-fits", "workloads/failed-turn"])
def test_a_case_about_a_limit_is_not_sent(serve, case):
    server = serve()
    with pytest.raises(UnsupportedError, match="engine settings"):
        broken_rules(server.url, case)
    assert server.bodies == []


@pytest.mark.parametrize(
    ("script", "rule"),
    [(stops_early, "output-complete"), (errs, "causal"), (lambda body, _: honest(body, 4), "false-hit")],
)
def test_a_bad_server_is_still_caught(serve, script, rule):
    assert rule in broken_rules(serve(script).url, "engine/single-request")


def test_a_seeded_run_may_meet_a_warm_cache(serve):
    url = f"{serve().url}#seed=1"
    assert [broken_rules(url, "engine/single-request") for _ in range(2)] == [set(), set()]


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (honest, 0),
        (lambda *_: web.json_response({"message": "too long"}, status=400), 1),
        (stops_early, 1),
        (lambda *_: [text(" w", "stop"), DONE], 1),
        (errs, 1),
        (lambda *_: web.Response(status=500), 1),
    ],
)
def test_a_replay_fails_if_the_server_did(serve, script, status):
    spec = json.dumps(aggregated([(0, 8, 4)]))
    result = CliRunner().invoke(cli, ["replay", "-", "--target", serve(script).url], input=spec, catch_exceptions=False)
    assert result.exit_code == status
    assert ("ended 1 of the replies early" in result.output) == (script is stops_early)
