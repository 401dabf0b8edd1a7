"""What an editor and pre-commit are told to do with specs and cases."""

import re

import jsonschema
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from harness.cli import cli
from harness.schemas import schema
from tests.integration.docs.commands import ROOT

load = YAML(typ="safe").load
[HOOK] = load(ROOT / ".pre-commit-hooks.yaml")


def test_the_manual_has_the_same_hook():
    page = (ROOT / "docs/getting-started.md").read_text(encoding="utf-8")
    [text] = re.findall(r"```yaml\n(repos:.*?)```", page, re.DOTALL)
    [local] = load(text)["repos"][0]["hooks"]
    assert [local[key] for key in ("id", "entry", "files")] == [HOOK[key] for key in ("id", "entry", "files")]


def test_the_hook_takes_only_specs_and_cases():
    ours = ["fixtures/a.case.yaml", "b.case.yml", "spec.yaml", "runs/spec.yaml", "big.spec.yaml"]
    others = ["buildspec.yaml", "case.yaml", "schemas/spec.schema.json", ".pre-commit-config.yaml"]
    assert [name for name in ours + others if re.search(HOOK["files"], name)] == ours


def test_the_hook_fails_on_one_bad_file_among_good_ones(tmp_path):
    _, *arguments = HOOK["entry"].split()
    good, bad = ROOT / "fixtures/first.case.yaml", tmp_path / "bad.case.yaml"
    bad.write_text(good.read_text().replace(" block_size:", " blok_size:"))
    assert CliRunner().invoke(cli, [*arguments, str(good)]).exit_code == 0
    assert CliRunner().invoke(cli, [*arguments, str(bad), str(good)]).exit_code == 2


@pytest.mark.parametrize(("name", "file"), [("case", "fixtures/first.case.yaml"), ("spec", "examples/handoff.yaml")])
def test_an_editor_accepts_the_file_that_users_start_from_and_marks_a_typo(name, file):
    text = (ROOT / file).read_text(encoding="utf-8")
    assert text.startswith(f"# yaml-language-server: $schema=../schemas/{name}.schema.json\n")
    editor = jsonschema.Draft202012Validator(schema(name))
    editor.validate(load(text))
    assert not editor.is_valid(load(text.replace("initial_workers", "initial_wokers")))
