from xml.etree import ElementTree

import pytest

from harness.conformance.cases import load_cells, orphans
from harness.errors import InputError, TargetError, UnsupportedError
from harness.events.files import read_log
from tests.integration.plugin.support import (
    BOTH_MODES,
    EXPECT_LINE,
    RACY,
    case_text,
    finishes_twice,
    hides,
    raises,
    real_clock,
    slower,
    unchanged,
)

OFFLINE_STANDS_IN = """
from harness.targets.registry import find_target
from harness.conformance import plugin

plugin.find_target = lambda name, options: find_target("offline", options)
"""


def matrix(result):
    """Passed, failed, known and not observable, by row."""
    start = next(i for i, line in enumerate(result.outlines) if line.startswith("target "))
    rows = [line.split() for line in result.outlines[start + 1 :]]
    return {" ".join(row[:3]): tuple(map(int, row[3:])) for row in rows if len(row) == 7 and "".join(row[3:]).isdigit()}


def test_no_path_runs_the_cases_and_only_the_cases(project):
    project.case()
    project.write("elsewhere/b.case.yaml", project.case().read_text())
    project.write("tests/test_other.py", "raise SystemExit('collected')")
    project.write("fixtures/test_beside.py", "raise SystemExit('collected')")
    project.write(".venv/fixtures/c.case.yaml", "not ours")
    project.update().assert_outcomes(passed=2)
    assert (project.root / "elsewhere/golden/b.vllm.jsonl").exists()


def test_a_case_may_end_in_yml_or_in_capitals(project):
    for name in ("A.CASE.YAML", "b[1].case.yml"):
        project.write(f"fixtures/{name}", case_text())
    project.update().assert_outcomes(passed=2)
    assert project.goldens().keys() == {"A.vllm.jsonl", "b[1].vllm.jsonl"}
    assert orphans(project.root / "golden") == []
    with pytest.raises(InputError, match="would share their goldens"):
        load_cells(project.case("b[1]"))


def test_the_default_targets_are_offline_and_live_and_nothing_is_a_skip(project):
    project.case("a", extra=BOTH_MODES, handoff=True)
    project.case("racy", extra=RACY)
    project.target("live", real_clock)
    result = project.run("--snapshot-update", "-v", targets=())
    result.assert_outcomes(passed=5)
    result.stdout.fnmatch_lines(["fixtures/racy.case.yaml::vllm-live: needs a virtual clock: it is about batching"])
    assert matrix(result) == {
        "live vllm -": (0, 0, 0, 1),
        "live vllm destination_missing": (1, 0, 0, 0),
        "live vllm full_prompt": (1, 0, 0, 0),
        "offline vllm -": (1, 0, 0, 0),
        "offline vllm destination_missing": (1, 0, 0, 0),
        "offline vllm full_prompt": (1, 0, 0, 0),
    }
    assert matrix(project.run("-k", "full_prompt and live", targets=())) == {"live vllm full_prompt": (1, 0, 0, 0)}


@pytest.mark.parametrize("arguments", [(), ("tests",)])
def test_no_case_is_a_failure(project, arguments):
    project.write("tests/test_other.py", "def test_it(): pass")
    result = project.run(*arguments)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["FAILED: no conformance case was judged.*harness init*"])


def test_selecting_no_case_is_a_failure_but_listing_them_is_not(project):
    project.case()
    assert project.run("-k", "misspelt").ret == pytest.ExitCode.TESTS_FAILED
    assert project.run("--collect-only").ret == pytest.ExitCode.OK


def test_a_misspelt_key_in_the_spec_draws_a_warning(project):
    path = project.case()
    path.write_text(path.read_text().replace("  max_in_flight", "  max_sim_tim_ms: 5\n  max_in_flight"))
    project.update("-W", "default").stdout.fnmatch_lines(["*a.case.yaml:6: spec.max_sim_tim_ms*"])


def test_a_malformed_case_is_one_failure_with_its_line(project):
    project.case("good")
    project.case("bad", expect="{requests: [{id: nobody, status: failed}]}")
    result = project.update()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines([f"fixtures/bad.case.yaml:{EXPECT_LINE}: *no request 'nobody'"])
    assert "Traceback" not in result.stdout.str()


@pytest.mark.parametrize(
    ("change", "counts", "text"),
    [
        (unchanged, (1, 0, 0, 0), "*1 passed*"),
        (real_clock, (1, 0, 0, 0), "*1 passed*"),
        (hides("kv_stored"), (1, 0, 0, 0), "*kv_stored*"),
        (slower, (0, 1, 0, 0), "*exact*"),
        (finishes_twice, (0, 1, 0, 0), "*terminal*"),
        (raises(TargetError("crashed")), (0, 1, 0, 0), "*other could not run: crashed"),
        (raises(UnsupportedError("no such engine")), (0, 0, 0, 1), "*other refuses it: no such engine"),
        (hides("admitted"), (0, 0, 0, 1), "*a.case.yaml::vllm-other: other does not report admitted"),
    ],
    ids=["same", "real clock", "sees less", "slower", "invariant", "crashes", "refuses", "blind"],
)
def test_another_target_is_judged(project, change, counts, text):
    project.case()
    project.target("other", change)
    result = project.run("-rP", targets=["other"])
    assert matrix(result) == {"other vllm -": counts}
    assert (result.ret == 0) == (counts[0] == 1)
    result.stdout.fnmatch_lines([text])


def test_a_real_clock_is_compared_with_offline_and_its_log_is_kept(project):
    def reuses_less(log):
        real_clock(log)
        next(e for e in log.events if e.get("reused_input_tokens"))["reused_input_tokens"] = 4

    project.case(expect="{requests: [{id: warm, status: completed}]}")
    project.target("other", reuses_less)
    result = project.run(targets=["other"])
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*causal*"])
    (saved,) = {line.removeprefix("Log: ") for line in result.outlines if line.startswith("Log: ")}
    assert read_log(saved).header["clock"] == "real"


def test_a_racy_case_is_not_observable_on_any_real_clock(project):
    project.case(extra=RACY)
    project.target("real", real_clock)
    project.target("virtual", unchanged)
    result = project.run(targets=["real", "virtual"])
    assert matrix(result) == {"real vllm -": (0, 0, 0, 1), "virtual vllm -": (1, 0, 0, 0)}


def test_any_target_name_gives_a_usable_id(project):
    project.case()
    names = ["command:run a::b", "command:run a/b"]
    for name in names:
        project.target(name, unchanged)
    project.run("-k", "command_run_..._2", targets=names).assert_outcomes(passed=1)


def test_the_target_gets_the_interpreter(project):
    project.case()
    result = project.run("--conformance-target-python=no/such/python", targets=["dynamo-offline"])
    assert result.ret != 0
    assert "no/such/python" in result.stdout.str().partition("Reproduce:")[0] + result.stderr.str()


def test_xdist_and_junit(project):
    project.case("racy", extra=RACY)
    project.write("golden/gone.vllm.jsonl", "")
    # The workers are processes of their own, which `project.target` does not reach.
    project.write("conftest.py", OFFLINE_STANDS_IN)
    project.write("known.yaml", "{version: 1, divergences: [{target: live, cells: [b], rules: [expect], reason: r}]}")
    result = project.run("-n2", "--snapshot-update", "--junitxml=out.xml", "--conformance-known=known.yaml", targets=())
    result.assert_outcomes(passed=1, failed=1)
    assert matrix(result) == {"live vllm -": (0, 0, 0, 1), "offline vllm -": (1, 0, 0, 0)}
    result.stdout.fnmatch_lines(["wrote golden/racy.vllm.jsonl", "warning: *no cell matches 'b'"])
    tests = ElementTree.parse(project.root / "out.xml").iter("testcase")
    assert {test.get("name"): test.find("failure") is not None for test in tests} == {
        "vllm-offline": False,
        "vllm-live": False,
        "no-orphans": True,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fixtures/a.case.yaml::vllm-live", "*add --conformance to run it"),
        ("--conformance-target live", "*--conformance-target needs --conformance"),
        ("--conformance --conformance-target ofline", "*unknown target 'ofline'*"),
        ("--conformance --conformance-target live --snapshot-update", "*needs the offline target*"),
        ("--conformance --conformance-builtin --snapshot-update", "*cannot rewrite*"),
        ("--conformance -p no:syrupy", "*needs the syrupy plugin*"),
    ],
)
def test_misuse_is_explained(project, arguments, message):
    result = project.pytest(*arguments.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])


@pytest.mark.parametrize("flags", [(), ("--conformance",)])
def test_help_lists_the_options(project, flags):
    result = project.pytest(*flags, "--help")
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["*--conformance-target=TARGET*"])


def test_the_plugin_can_give_way_to_a_users_own_option(project):
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--conformance', action='store_true')")
    project.write("tests/test_own.py", "def test_it(pytestconfig): assert pytestconfig.option.conformance")
    project.pytest("-p", "no:replay_harness", "--conformance").assert_outcomes(passed=1)


def test_a_users_own_harness_module_is_left_alone(project):
    project.write("harness.py", "MINE = True")
    project.write("tests/test_own.py", "def test_it(): from harness import MINE")
    project.pytester.runpytest_subprocess().assert_outcomes(passed=1)
    project.pytester.runpytest_subprocess("--conformance").stderr.fnmatch_lines(["*harness.py hides it*"])
