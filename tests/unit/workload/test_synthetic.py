"""The expected draws are those of Dynamo 1.5.1."""

import json

from click.testing import CliRunner

from harness.cli import cli
from harness.workload.scenario import load_scenario


def generated(count, **flags):
    return load_scenario(None, **{"input_tokens": 200, "output_tokens": 2, "request_count": count} | flags)


def test_poisson_starts():
    starts = [request.arrival_ms for request in generated(4, request_rate=10.0).requests]
    assert starts == [0, 74.77246176406965, 153.01953951913882, 254.207536844964]


def test_an_interval_goes_by_way_of_a_rate():
    assert generated(2, arrival_interval_ms=30.0).requests[1].arrival_ms == 1000 / (1000 / 30) != 30


def test_groups_share_whole_engine_blocks():
    scenario = generated(8, replay_concurrency=1, shared_prefix_ratio=0.625, num_prefix_groups=7)
    assert [request.hash_ids[0] for request in scenario.requests] == [0, 3, 1, 3, 6, 4, 6, 2]
    assert scenario.spec.trace_block_size == 3 * 64


def test_the_command_needs_no_input_and_counts_sessions():
    flags = "--input-tokens 8 --output-tokens 2 --request-count 3 --turns-per-session 2 --request-rate 5"
    result = CliRunner().invoke(cli, ["replay", *flags.split(), "--report-json", "-"])
    assert json.loads(result.stdout)["completed_requests"] == 6
    assert "synthetic; 6 turns in 3 sessions" in result.stderr
