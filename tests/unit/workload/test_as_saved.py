"""Files as people save them give what the clean file gives, or a message that names the cause."""

import gzip
import json
import re
from dataclasses import astuple

import pytest

from harness.tools.calibrate.recording import read_runs
from harness.workload.scenario import load_scenario
from tests.unit.spec.support import AGGREGATED, refusal, spec
from tests.unit.workload.support import FLAGS_OF, SAMPLES
from tests.unit.workload.test_other_formats import RECORDINGS, VIDUR, table

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
SEMICOLONS = VIDUR.replace(",", ";")
TABLES = sorted(SAMPLES.glob("*.csv"))
JSON_TRACES = [*sorted(SAMPLES.glob("*.jsonl")), *sorted(RECORDINGS.iterdir())]

ENCODED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}
TABLE_FORMS = {
    "upper case": str.upper,
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "quotes and spaces": lambda text: re.sub(r"[^,\n]+", r' "\g<0>"', text),
    "title": lambda text: "sep=,\nExported: Monday, by hand\n,,\n" + text,
    "blank rows": lambda text: text.replace("\n", ",\n \n,,\n"),
    "point": lambda text: re.sub(r",(\d+)(?=[,\n])", r",\1.0", text),
    "thousands": lambda text: re.sub(r",(\d)(\d{3}),", r',"\1,\2",', text),
    "header again, and totals": lambda text: text + text.partition("\n")[0] + "\nTotal,1,1\n",
    "reversed": lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.split("\n")),
    "thousands points": lambda text: re.sub(r";(\d)(\d{3});", r";\1.\2;", text.replace(",", ";").replace(".", ",")),
    "full width": lambda text: re.sub(r"(?m)^[\d.]+", lambda n: "".join(chr(ord(c) + 0xFEE0) for c in n[0]), text),
    "units": lambda text: text.replace("\n", "\n\n[s],tokens,-\n", 1),
    "index": lambda text: "".join(f"{n or ''},{line}" for n, line in enumerate(text.splitlines(keepends=True))),
    "fence": lambda text: f"```csv\n{text}```\n",
}


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


JSON_FORMS = {
    "array": lambda text: json.dumps(rows_of(text)),
    "array under a key": lambda text: json.dumps({"data": rows_of(text)}),
    "indented array under a key": lambda text: json.dumps({"Rows": rows_of(text)}, indent=2),
    "pages": lambda text: "".join(json.dumps({"records": [r]}) + "\n" for r in rows_of(text)) + '{"records": []}',
    "among other keys": lambda text: json.dumps({"schema": {"fields": []}, "data": rows_of(text), "has_more": False}),
    "indented among other keys": lambda text: json.dumps({"name": "x", "data": rows_of(text), "n": [1]}, indent=2),
    "indented array": lambda text: json.dumps(rows_of(text), indent=2),
    "as jq prints": lambda text: "\n".join(json.dumps(row, indent=2) for row in rows_of(text)),
    "upper case": lambda text: re.sub(r'"\w+":', lambda key: key[0].upper(), text),
    "camel case": lambda text: re.sub(r'"\w+":', lambda key: re.sub("_(.)", lambda m: m[1].upper(), key[0]), text),
    "quoted numbers": lambda text: re.sub(r"(?<=[ \[])-?[\d.]+(?=[,}\]])", r'"\g<0>"', text),
    "trailing commas": lambda text: re.sub(r"(?<![\[{])([}\]])(?=[,}\]]|$)", r",\1", text, flags=re.M),
    "trailing commas in a list": lambda text: "[\n" + text.replace("}\n", "\n// end\n,},\n") + "]",
    "title and fence": lambda text: f"My trace\n```json\n// rows\n{text}\n```\n",
    "point": lambda text: re.sub(r"(?<=: )\d{1,9}(?=[,}])", r"\g<0>.0", text),
}


def loaded(path, like):
    scenario = load_scenario(path, **FLAGS_OF.get(like.stem, {}))
    return [astuple(request) for request in scenario.requests], scenario.spec, len(scenario.warnings)


@pytest.mark.parametrize("path", TABLES + JSON_TRACES, ids=lambda path: path.name)
def test_each_way_to_save_a_trace_gives_the_same_requests(tmp_path, path):
    text, clean = path.read_text(), loaded(path, path)
    forms = {name: form(text).encode() for name, form in (TABLE_FORMS if path in TABLES else JSON_FORMS).items()}
    if path.name == "burstgpt-sessions.csv":
        forms["upper case"] = re.sub("^.*", lambda header: header[0].upper(), text).encode()
    for name, data in (forms | {name: encode(text) for name, encode in ENCODED.items()}).items():
        (tmp_path / "saved").write_bytes(data)
        assert loaded(tmp_path / "saved", path) == clean, name


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2023-11-16 23:59:59.5000000", "2023-11-17 00:00:01.0000000"),
        ("2023-11-16T23:59:59.5Z", "2023-11-17T05:30:01+0530"),
        ("2023-11-17", "2023-11-17 00:00:01.5"),
        ("2023/11/16 23:59:59.5 UTC", "2023/11/17 0:00:01 UTC"),
        ("11/16/2023 11:59:59.5 PM", "11/17/2023 12:00:01 AM"),
        ("12/05/2024 23:59:59.5", "13/05/2024 00:00:01"),
        ("05/12/24 23:59:59.5", "05/13/24 00:00:01"),
        ("05/06/2024 10:00:00", "05/06/2024 10:00:01.5"),
        ("05.06.2024 23:59:59,5", "06.06.2024 00:00:01"),
        ("Nov 16, 2023 23:59:59.5", "Fri, 17 Nov 2023 00:00:01"),
        ("1700000000.5", "1700000002"),
        ("1700000000500000001", "1700000002000000001"),
    ],
)
def test_date_spellings(saved, first, second):
    scenario = load_scenario(saved(f'{AZURE}"{first}",8,1\n"{second}",9,2\n'))
    assert (table(scenario), scenario.warnings) == ([(0, 8, 1), (1500, 9, 2)], ())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            AZURE + "05/06/2024 23:59:59,8,1\n05/07/2024 00:00:01,8,1",
            ':2: TIMESTAMP: "05/06/2024 23:59:59" may have the day',
        ),
        (AZURE + "24/05/12 23:59:59,8,1\n24/05/13 00:00:01,8,1", ':3: TIMESTAMP: "24/05/13" may have the year first'),
        (AZURE + "13/05/2024 1:00:00,8,1\n13/05/2024 1:00:01,x,1", ":3: ContextTokens: must be a whole number"),
        (AZURE + "15:46.7,8,1", ':2: TIMESTAMP: "15:46.7" has no full date'),
        (AZURE + "2024-05-12 10:00:00,8,1\n2024-05-12 10:00:01Z,8,1", "all have a time zone"),
        (AZURE + "2024-05-12 10:00:00 IST,8,1", 'the zone "IST"'),
        (AZURE + "45246.76,8,1", "--trace-time-unit"),
        (VIDUR + "0,1.000,1", ':2: num_prefill_tokens: "1.000" may have a thousands separator'),
        (VIDUR + '0,8,1\n"1,250",8,1', ':3: arrived_at: "1,250" may have a thousands separator'),
        (SEMICOLONS + "0,5;8;1\n1.25;8;1", ':3: arrived_at: "1.25" has `.` for a decimal mark'),
        (SEMICOLONS + "7;8;1\n1.250;8;1", ':3: arrived_at: "1.250" may have a thousands separator'),
        (SEMICOLONS + "7;8;2,000", ':2: num_decode_tokens: "2,000" may have a thousands separator'),
        (VIDUR + "0.5,187.125,1", ":2: num_prefill_tokens: must be a whole number"),
        (VIDUR + "min,,\n0,8,1", ':2: arrived_at: the unit must be s, ms, us or ns, not "min"'),
        (VIDUR.replace("\n", ",total\n") + "0,8,52,60\n1,8,5", ":3: has 3 cells, but the header has 4; the file may"),
        (VIDUR.replace("prefill_tokens", "prefill_tokens (k)") + "0,8,1", 'written in full, not in "k"'),
        (VIDUR + "0,1,024,7", ":2: has 4 cells, but the header has 3"),
        (VIDUR + "0,8,", ":2: num_decode_tokens: must be a whole number from 0 to 10,000,000, not an empty cell"),
        (VIDUR + "0,8.5,1", ":2: num_prefill_tokens: must be a whole number"),
        ('{"n": 1,\n"data": [\n{"timestamp": "x", "output_length": 1, "hash_ids": [1]}]}', ":3: timestamp: must"),
        ('{"data": [\n{"timestamp": 0, "output_length": 1, "hash_ids": [1]},\n{"time', "may be cut short"),
        ("{'id': 7, 'timestamp': 0, 'output_length': 1}", "rows are in Python's quotes"),
        (AZURE.replace("\n", ",Model\n") + "NaT,NaN,NaN,llama\n2024-05-12,8,1,llama", ":2: TIMESTAMP: must be"),
        (VIDUR.replace("\n", ",model\n") + ",,,llama\n0,8,1,llama", ":2: arrived_at: must be a number"),
        (VIDUR + "\\N,\\N,\\N\n0,8,1", ":2: arrived_at: must be a number"),
        ("{'timestamp': 0, 'output_length': 1, 'hash_ids': [1]}", "rows are in Python's quotes"),
        (VIDUR + "nan,8,1", ":2: arrived_at: must be a number"),
        (VIDUR + "#REF!,#REF!,#REF!", ":2: arrived_at: must be a number"),
        (AZURE + "n/a,NaN,null\n2024-05-12 00:00:00,8,1", ":2: TIMESTAMP: must be a number, or a date"),
        (VIDUR + '0,"8,1\n1,8,1', "not valid CSV"),
        (VIDUR.replace("\n", ",Arrived At\n0,8,1,5"), ":1: Arrived At: this column is here twice"),
        ('[\n{"timestamp": 0, "output_length": 1,\n "hash_ids": [1]},\n\n{"timestamp": "x"}]', ":5: timestamp: must"),
        ('[\n{"timestamp": 0, "output_length": 1, "hash_ids": [1]},\n', "never closed"),
        ('[\n{"timestamp": 0,\n "output_len', ":2: not valid JSON: this row never ends"),
        ('[\n{"timestamp": 0,\n "output_length": }]', ":3: not valid JSON"),
        ('{"timestamp": 0, "TimeStamp": 1, "Timestamp": 2, "hash_ids": [1]}', "timestamp: this key is given twice"),
        ('ids": [1]}\n{"timestamp": 0, "output_length": 1, "hash_ids": [1]}', ":1: not valid JSON"),
        ('{"timestamp": 0, "output_length": 1, "hash_ids": [1]}\n{"timestamp": 1, "out', "may have been cut short"),
        (f"topology:\u00a0{AGGREGATED}\nrequests: []", "no-break space"),
    ],
)
def test_where_a_file_is_ambiguous_or_damaged_the_message_names_the_cause(saved, text, message):
    assert message in str(refusal(saved(text)))


ROW = {"timestamp": 0, "input_length": 8, "output_length": 1, "hash_ids": [1]}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "values",
    [
        [{"data": [{"a": 1}]} | ROW] * 2,
        [ROW | {"rows": [ROW | {"output_length": 9}]}] * 2,
        [{"data": [ROW | {"engine": "vllm"}] * 2}],
    ],
)
def test_a_row_may_have_the_key_of_a_wrapper_or_of_a_spec(saved, values, indent):
    text = "\n".join(json.dumps(value, indent=indent) for value in values)
    assert table(load_scenario(saved(text))) == [(0, 8, 1)] * 2


def test_rows_on_one_line_are_named_apart(saved):
    text = JSON_FORMS["array"]((RECORDINGS / "aiperf-profile-export.jsonl").read_text())
    requests = load_scenario(saved(text.replace("x_request_id", "other"))).requests
    assert [request.id for request in requests] == ["request_3", "request_2", "request_5"]


def test_a_recording_is_tidied_for_calibration_too(saved):
    text = JSON_FORMS["indented array"]((RECORDINGS / "aiperf-profile-export.jsonl").read_text())
    [recording] = read_runs(saved(JSON_FORMS["upper case"](text)))
    assert [(r.input_length, r.ttft_ms) for r in recording.requests] == [(550, 44.8), (300, 31.5), (640, 27.3)]


@pytest.mark.parametrize(
    ("text", "second"),
    [
        (SEMICOLONS + "0;8;1\n2;1.313;1", (2000, 1313, 1)),
        (SEMICOLONS + "0;8;1\n1.250;2.000;1\n1300,5;8;1", (1_250_000, 2000, 1)),
        (SEMICOLONS + "0;8;1\n1.250;2.000;1\n1.5;8;1", (1250, 2, 1)),
        (VIDUR + "0.000,8.000,1.000\n1.250,374.000,2.000", (1250, 374, 2)),
        (VIDUR + "ms,tokens,tokens\n0,8,1\n3,8,1", (3, 8, 1)),
        (VIDUR + "ms,n/a,n/a\n0,8,1\n3,8,1", (3, 8, 1)),
        (VIDUR.replace("_at", "_at (µs)") + "0,8,1\n3000,8,1", (3, 8, 1)),
        (VIDUR.replace("\n", ",session_id\n") + "0,8,1\n3,8,1", (3000, 8, 1)),
        (AZURE + "yyyy-mm-dd hh:mm:ss,,\n2024-05-12 10:00:00,8,1\n2024-05-12 10:00:02,9,1", (2000, 9, 1)),
    ],
)
def test_the_rest_of_a_table_settles_how_a_cell_is_read(saved, text, second):
    assert table(load_scenario(saved(text)))[1] == second


@pytest.mark.parametrize("form", ["```json\n{}\n```\n", "// mine\n{}"])
@pytest.mark.parametrize("indent", [None, 1])
def test_a_spec_copied_with_its_fence_or_a_comment(saved, form, indent):
    assert table(load_scenario(saved(form.format(json.dumps(spec(), indent=indent))))) == table(load_scenario(spec()))


def test_what_is_the_users_own_in_a_row_stays_as_written(saved):
    row = '{"timestamp": 0, "input_length": 8, "output_length": 1, "hash_ids": [1], "request_id": "%s", %s}\n'
    text = row % ("007", '"headers": {"X-Id": 1, "x-id": 2, "x_id": 3}') + row % ("a,]//b,}", '"policy_class": "1.0",')
    first, second = load_scenario(saved(text)).requests
    assert (first.id, second.id, second.metadata) == ("007", "a,]//b,}", {"policy_class": "1.0"})
