import json

import pytest

from harness.process.group import ERROR_TAIL_BYTES, stderr_tail
from harness.util.target_names import command_words, scrub, target_label, target_labels

S = "sk-4fQ9zT7w"

LABELS = {
    "./x": "./x",
    "python sim.py": "python sim.py",
    "/usr/bin/python3.12 -u tools/sim.py --strict": "/usr/bin/python3.12 -u tools/sim.py --strict",
    "uv run python sim.py": "uv run python sim.py",
    f"sh -c './x {S} sim.py'": "sh -c ...",
    f"python -m sim.main {S}": "python -m sim.main ...",
    f"./x --api-key={S}": "./x --api-key=...",
    f"./x --api-key {S} -v": "./x --api-key ... -v",
    f"./x --api-key -{S}": "./x --api-key ...",
    f"./x -k{S}": "./x ...",
    f"./x -m {S}": "./x -m ...",
    f"./x {S}": "./x ...",
    f"KEY={S} ./x": "KEY=... ./x",
    f"env KEY={S} ./x {S}": "env KEY=... ./x ...",
    f"sh -c './x --api-key {S}'": "sh -c ...",
    f"sh -c 'KEY={S} python sim.py'": "sh -c KEY=...",
    f"bash -lc './x {S}'": "bash ... ...",
    f"'./x --api-key {S}'": "'./x ...'",
    f"./x -H 'Authorization: Bearer {S}'": "./x -H ...",
    f"./x --url=https://me:{S}@host/v1": "./x --url=...",
    f"""./x --config '{{"key": "{S}"}}'""": "./x --config ...",
}


@pytest.mark.parametrize(("line", "label"), LABELS.items())
def test_a_label_names_the_program_and_no_value(line, label):
    assert target_label(f"command:{line}") == f"command:{label}"
    assert target_label(f"command:{label}") == f"command:{label}"


@pytest.mark.parametrize("line", [line for line in LABELS if S in line])
def test_a_program_that_repeats_a_value_is_not_quoted_on_it(line):
    target = f"command:{line}"
    said = f"bad key {S}; I was run as {command_words(target)} or {json.dumps(line)}"
    assert S not in scrub(said, target)
    assert scrub(said, target).startswith("bad key ")


@pytest.mark.parametrize("word", ["c2VjcmV0c2VjcmV0MQ==", "c2VjcmV0c2VjcmV0MTI=", "--Zx81kQ"])
def test_a_value_that_looks_like_a_name_is_hidden(word):
    assert target_label(f"command:./x {word}") == "command:./x ..."


def test_a_line_that_cannot_be_split_keeps_only_its_program():
    assert target_label(f"command:./x --api-key '{S}") == "command:./x"


def test_error_output_keeps_its_words_numbers_and_files():
    said = f'File "{__file__}", line 1, in main\nRuntimeError: out of memory'
    assert scrub(said, f"command:./x --workers 1 --log {__file__}") == said
    assert scrub(said, "command:sh -c 'echo RuntimeError: out of memory >&2; exit 1'") == said


def test_a_short_value_is_hidden_if_its_option_says_that_it_is_secret():
    assert scrub("abc is no key of abcd", "command:./x --password abc") == "... is no key of abcd"


def test_credentials_of_a_url_and_keys_of_the_environment_are_hidden(monkeypatch):
    monkeypatch.setenv("HARNESS_API_KEY", "k3y")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    said = "k3y hf_abcdefgh p@ss p%40ss bWU6cEBzcw== q1w2 stays"
    assert scrub(said, "http://me:p%40ss@127.0.0.1:1/?sig=q1w2#model=stays") == "... " * 6 + "stays"


def test_the_cut_of_long_error_output_leaves_no_half_of_a_secret():
    said = f"{S} ".encode() + b"x" * (ERROR_TAIL_BYTES - len(S))
    assert S[1:] not in stderr_tail(said, f"command:./x {S}")


def test_targets_that_differ_only_in_a_value_stay_apart():
    labels = target_labels(["command:./x a", "live", "command:./x b", "command:./x a"])
    assert list(labels.values()) == ["command:./x ... #1", "live", "command:./x ... #3"]
