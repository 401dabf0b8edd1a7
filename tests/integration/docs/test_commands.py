"""The commands of the manual and of `--help` work as they are written."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from harness.cli import cli
from tests.integration.docs.commands import FAILS, PAGES, ROOT, commands_in, commands_of, why_not_run
from tests.integration.http.server import honest
from tests.integration.plugin.conftest import LEAN
from tests.integration.plugin.support import case_text

SERVER = "http://127.0.0.1:8000"
SUBCOMMANDS = cli.list_commands(click.Context(cli))


def harness(*arguments, status=0):
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert result.exit_code == status, f"harness {shlex.join(arguments)}\n{result.output}"
    return result.output


def parse(words, project):
    program, *arguments = words
    if program == "harness":
        name, *rest = arguments
        assert name in SUBCOMMANDS
        cli.get_command(click.Context(cli), name).make_context(name, rest)
    elif program == "pytest":
        project.pytester.parseconfig(*LEAN, *arguments)


def run(words, reader, serve):
    if SERVER in words:
        url = serve(lambda body, cached: honest(body, cached // 16 * 16)).url
        words = [url if word == SERVER else word for word in words]
    else:
        assert not any("://" in word for word in words), f"a test reaches only its own server, as {SERVER}"
    if "my.case.yaml" in words:
        reader.write("my.case.yaml", case_text())
    if "profile_export.jsonl" in words:
        workload = "--input-tokens 300 --output-tokens 8 --request-count 40 --request-rate 10"
        harness("replay", *workload.split(), "--events", "profile_export.jsonl")
    program, *arguments = words
    if program == "harness":
        harness(*arguments, status=1 if re.search(FAILS, shlex.join(words)) else 0)
    else:
        assert program == "pytest", f"{shlex.join(words)}: run it here, or give NOT_RUN the reason"
        assert reader.pytest(*arguments).ret == 0, shlex.join(words)


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_the_commands_of_a_page_run_in_their_order(page, reader, serve):
    if page.name == "README.md":
        harness("init")  # Its reader is in a clone, which has cases.
    for words in commands_of(page):
        if why_not_run(words):
            parse(words, reader)
        else:
            run(words, reader, serve)


def test_the_example_workflow_runs_the_cases_and_keeps_what_a_failure_leaves(reader):
    [job] = YAML(typ="safe").load(ROOT / "examples/github-actions.yml")["jobs"].values()
    *_, test, upload = job["steps"]
    [[program, *arguments]] = commands_in(test["run"])
    assert program == "pytest"
    harness("init")
    assert reader.pytest(*arguments).ret == 0
    case = reader.root / "fixtures/first.case.yaml"
    case.write_text(case.read_text().replace("status: completed", "status: rejected"))
    assert reader.pytest(*arguments).ret == 1
    assert [(reader.root / path).exists() for path in upload["with"]["path"].split()] == [True] * 3


@pytest.mark.parametrize("name", ["", *SUBCOMMANDS])
def test_every_help_has_an_example_that_parses(name, project):
    found = re.search(r"Examples?:\n(.*?)\n\n", harness(*name.split(), "--help"), re.DOTALL)
    assert found, "no example"
    examples = commands_in(found[1])
    assert any(words[0] == "harness" and name in ("", words[1]) for words in examples)
    for words in examples:
        parse(words, project)


def test_commands_are_found_in_lists_and_sessions(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("1. Do\n   ```sh\n   a 'b #' \\\n     c && d  # e\n   ```\n```console\n$ f\nit's output\n```\n")
    assert commands_of(page) == [["a", "b #", "c"], ["d"], ["f"]]
    assert ["harness", "init"] in commands_of(ROOT / "docs/getting-started.md")


@pytest.mark.parametrize("command", ["harness replay --no-such", "harness setup no-such", "pytest --conformance-no"])
def test_a_command_that_is_only_parsed_can_fail(command, project):
    with pytest.raises((click.UsageError, pytest.UsageError)):
        parse(command.split(), project)
