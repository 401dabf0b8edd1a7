import io
import json

import pytest
from jsonschema import Draft202012Validator

from harness import replay
from harness.errors import InputError
from harness.events.files import log_lines, parse_log, read_log, write_log
from harness.events.log import EventLog
from harness.events.schema import line_schema
from harness.replayer import recorder
from harness.replayer.run import simulate_into
from harness.workload.scenario import load_scenario
from tests.unit.checks.logs import AGG, SOURCE_FIRST, changed

HEADER = '{"format":"harness.events","version":1}'


def test_a_log_survives_a_file_to_the_last_bit(tmp_path):
    log = changed(SOURCE_FIRST, "terminal", t_ms=22.000000000000004, reason="naïve\n\u2028")
    write_log(log, tmp_path / "log.jsonl")
    assert read_log(tmp_path / "log.jsonl") == log


def test_equal_logs_give_equal_bytes():
    def backwards(value):
        if isinstance(value, dict):
            return {key: backwards(value[key]) for key in reversed(value)}
        return value

    events = [backwards(event) | {"t_ms": int(event["t_ms"])} for event in AGG.events]
    lines = list(log_lines(EventLog(backwards(AGG.header), events)))
    assert lines == list(log_lines(AGG))
    assert lines[0].startswith(HEADER[:-1])
    assert lines[2] == '{"t_ms":0.0,"kind":"placed","request":"a","pool":"agg","worker":0}\n'


@pytest.mark.parametrize(
    ("lines", "error"),
    [
        ([], "log: empty"),
        (["[", HEADER, "]"], "log:1: an event log is JSON Lines"),
        (["", "{", HEADER[1:]], "log:2: an event log is JSON Lines"),
        (['{"t_ms":0}'], "log:1: not an event log"),
        (['{"format":"harness.events","version":2,"pools":7}'], "log:1: version: this release reads version 1"),
        (['{"format":"harness.events"}'], "log:1: version: missing"),
        ([HEADER[:-1] + ',"pools":{"agg":{"block_size":0}}}'], "log:1: pools.agg.block_size: expected a whole number"),
        ([HEADER, "", '{"t_ms":0,'], "log:3: not a line of JSON"),
        ([HEADER, '{"t_ms":NaN,"kind":"stalled"}'], "log:2: not a line of JSON"),
        ([HEADER, "[" * 100_000], "log:2: not a line of JSON"),
        ([HEADER, "[]"], "log:2: expected an object"),
        ([HEADER, HEADER], "log:2: kind: missing"),
        ([HEADER, '{"t_ms":0,"kind":"arived"}'], "did you mean 'arrived'"),
        ([HEADER, '{"t_ms":0,"kind":"token"}'], "log:2: request: missing"),
        ([HEADER, '{"t_ms":0,"kind":"token","request":"a","indx":0}'], "log:2: indx: unknown field (did you mean"),
        ([HEADER, '{"t_ms":0,"kind":"token","request":"a","index":true}'], "log:2: index: expected a whole number"),
    ],
)
def test_an_error_gives_the_place_and_the_cause(lines, error):
    with pytest.raises(InputError) as raised:
        parse_log(lines, "log")
    assert error in str(raised.value)


def test_the_schema_and_the_reader_agree():
    schema = line_schema()
    Draft202012Validator.check_schema(schema)
    awkward = [None, True, -1, 1, 1.0, 0.5, "agg", [1], ["a"], {}]
    header = {key: value for key, value in SOURCE_FIRST.header.items() if key != "observes"} | {
        "observes": {"token": []}
    }
    samples = {"header": header} | {event["kind"]: event for event in AGG.events + SOURCE_FIRST.events}
    for name, sample in samples.items():
        assert Draft202012Validator(schema).is_valid(sample)
        validator = Draft202012Validator(schema["$defs"][name])
        variants = [sample | {key: value} for key in [*sample, "other"] for value in awkward]
        variants += [{k: v for k, v in sample.items() if k != key} for key in sample]
        for variant in variants:
            try:
                accepted = bool(parse_log([HEADER] * (name != "header") + [json.dumps(variant)], "log"))
            except InputError:
                accepted = False
            assert accepted == validator.is_valid(variant), variant


def test_a_log_written_during_the_replay_equals_the_one_kept_in_memory(monkeypatch):
    monkeypatch.setattr(recorder, "_EVENTS_HELD", 1)
    requests = [
        {"id": name, "arrival_time_ms": 0, "input_tokens": 200, "output_tokens": 3}
        for name in ("z", 'a},{"t_ms":', "é")
    ]
    topology = {"kind": "aggregated", "workers": {"initial_workers": 2}}
    spec = {"version": 1, "topology": topology, "requests": requests, "capture": {"tokens": True, "blocks": True}}
    stream = io.StringIO()
    assert simulate_into(stream, load_scenario(spec)).log is None
    assert stream.getvalue() == "".join(log_lines(replay(spec).log))
