import io
import json
import re

import pytest
from jsonschema import Draft202012Validator

from harness import replay
from harness.errors import InputError
from harness.events.files import event_lines, log_lines, parse_log, read_log, write_log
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


def header(keys):
    return f"{HEADER[:-1]},{keys}}}"


def token(keys):
    return f'{{"t_ms":0,"kind":"token","request":"a",{keys}}}'


BAD_LOGS = {
    "empty": ([], None, None),
    "an array": (["[", HEADER, "]"], 1, None),
    "indented": (["", "{", HEADER[1:]], 2, None),
    "no header": (['{"t_ms":0}'], 1, None),
    "another format": (['{"pools":7,"format":"other","version":2}'], 1, "format"),
    "a later version": (['{"pools":7,"format":"harness.events","version":2}'], 1, "version"),
    "no version": (['{"format":"harness.events"}'], 1, "version"),
    "too small": ([header('"pools":{"agg":{"block_size":0}}')], 1, "pools.agg.block_size"),
    "not null either": ([header('"pools":{"agg":{"max_num_seqs":"4"}}')], 1, "pools.agg.max_num_seqs"),
    "a misspelt pool": ([header('"pools":{"decod":{}}')], 1, "pools.decod"),
    "missing in a list": ([header('"late_spells":[{"t_ms":1}]')], 1, "late_spells[0].late_ms"),
    "a misspelt word in a list": ([header('"observes":{"token":["pool","indx"]}')], 1, "observes.token[1]"),
    "a kind without fields": ([header('"observes":{"transfer_completed":["x"]}')], 1, "observes.transfer_completed"),
    "cut short": ([HEADER, "", '{"t_ms":0,'], 3, None),
    "NaN": ([HEADER, '{"t_ms":NaN,"kind":"stalled"}'], 2, None),
    "too deep": ([HEADER, "[" * 100_000], 2, None),
    "not an object": ([HEADER, "[]"], 2, None),
    "two headers": ([HEADER, HEADER], 2, "kind"),
    "a misspelt kind": ([HEADER, '{"t_ms":0,"kind":"arived"}'], 2, "kind"),
    "no request": ([HEADER, '{"t_ms":0,"kind":"token"}'], 2, "request"),
    "a negative time": ([HEADER, '{"t_ms":-1,"kind":"stalled"}'], 2, "t_ms"),
    "a misspelt field": ([HEADER, token('"indx":0')], 2, "indx"),
    "a field with punctuation": ([HEADER, token('"`a.b` [0]":0')], 2, "`a.b` [0]"),
    "true as a count": ([HEADER, token('"index":true')], 2, "index"),
    "text as a count": ([HEADER, token('"index":"4"')], 2, "index"),
    "a fraction as a count": ([HEADER, token('"worker":1.0,"index":4.5')], 2, "index"),
    "too large": ([HEADER, token('"index":1e30')], 2, "index"),
}


def problem_of(lines):
    with pytest.raises(InputError) as raised:
        parse_log(lines, "log")
    (problem,) = raised.value.problems
    return problem


@pytest.mark.parametrize(("lines", "line", "field"), BAD_LOGS.values(), ids=BAD_LOGS)
def test_an_error_gives_the_place(lines, line, field):
    problem = problem_of(lines)
    assert (problem.file, problem.line, problem.field) == ("log", line, field)


def test_an_error_gives_the_cause(snapshot):
    # In brackets is the JSON parser's own wording, which its upgrades may change.
    messages = {name: problem_of(lines).message for name, (lines, _, _) in BAD_LOGS.items()}
    assert {name: re.sub(r"JSON \(.*\):", "JSON (...):", text) for name, text in messages.items()} == snapshot


def test_numbers_get_their_declared_types_and_keys_keep_their_order():
    first = header('"own":2.0,"pools":{"decode":{"workers":4.0},"prefill":{}},"lateness_ms":1')
    log = parse_log([first, token('"index":4.0'), token('"index":5,"worker":0')], "log")
    assert json.dumps([log.header, *log.events], separators=",:") == "[{},{},{}]".format(
        header('"own":2.0,"pools":{"decode":{"workers":4},"prefill":{}},"lateness_ms":1.0'),
        *(token(keys).replace('"t_ms":0', '"t_ms":0.0') for keys in ('"index":4', '"index":5,"worker":0')),
    )


def test_every_kind_field_and_header_key_has_a_meaning_on_one_line():
    for name, definition in line_schema()["$defs"].items():
        for key, part in ({"": definition} | definition["properties"]).items():
            assert key == "kind" or re.fullmatch(r".+\.", part.get("description", "")), (name, key)


def test_the_schema_and_the_reader_agree():
    schema = line_schema()
    Draft202012Validator.check_schema(schema)
    awkward = [None, True, -1, 1, 1.0, 0.5, "agg", [1], ["a"], {}]
    first = {key: value for key, value in SOURCE_FIRST.header.items() if key != "observes"} | {
        "observes": {"token": []}
    }
    samples = {"header": first} | {event["kind"]: event for event in AGG.events + SOURCE_FIRST.events}
    for name, sample in samples.items():
        assert Draft202012Validator(schema).is_valid(sample)
        validator = Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": schema["$defs"]})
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


@pytest.mark.parametrize("request_id", ["r0", "é", "\x7f", 'a\nb\x1f"\\/', "\ud800"])
def test_events_are_written_as_the_standard_library_writes_them(request_id):
    for amount in (0.0, 1e-4, 9.9e-5, 1e-7, 0.1 + 0.2, 123456.789, 9999999999999998.0, 1e16, 1e300, 3):
        for t_ms, duration_ms in ((amount, 1.0), (1.0, amount)):
            event = {"t_ms": t_ms, "kind": "transfer_started", "request": request_id, "duration_ms": duration_ms}
            floats = event | {"t_ms": float(t_ms), "duration_ms": float(duration_ms)}
            assert event_lines([event]) == json.dumps(floats, separators=(",", ":")) + "\n"
