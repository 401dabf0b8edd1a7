"""`--conformance-against`: nothing, a target's own goldens, or another target."""

import json
from itertools import count

import pytest

from tests.integration.plugin.support import finishes_twice, hides, real_clock, slower, unchanged

NONE, GOLDEN = "--conformance-against=none", "--conformance-against=golden"
TIMED = "{requests: [{id: warm, first_reuse: 8}], events: [{kind: first_token, request: warm, at_ms: [26]}]}"
MINE = "golden-mine/a.vllm.jsonl"


def run(project, *arguments, target="mine"):
    return project.run("fixtures", *arguments, targets=[target])


def update(project, target="mine"):
    return run(project, GOLDEN, "--snapshot-update", target=target)


def files(project):
    return {path.relative_to(project.root).as_posix(): path.read_text() for path in project.root.glob("golden*/**/*.*")}


def of_version(version, change=unchanged):
    def versioned(log):
        change(log)
        log.header["target_version"] = version

    return versioned


def test_none_checks_the_invariants_and_what_any_engine_must_meet(project):
    project.case(expect=TIMED)
    project.target("mine", slower)
    run(project).assert_outcomes(failed=1)
    result = run(project, NONE, "-rP")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["Not checked, as they hold only for *expect.events?0?"])

    project.case(expect=TIMED, extra="holds_for: any\n")
    run(project, NONE).stdout.fnmatch_lines(["?expect? *at ?26.0? ms*", "Reproduce: *--conformance-against=none *"])
    project.case(expect="{requests: [{id: warm, first_reuse: 4}]}")
    run(project, NONE).assert_outcomes(failed=1)
    project.case(expect="{requests: [{id: warm, first_reuse: 4, holds_for: rules}]}")
    run(project, NONE).stdout.fnmatch_lines(["1 cell held mine to no expectation*", "*1 passed*"])
    project.target("mine", finishes_twice)
    run(project, NONE).stdout.fnmatch_lines(["?ends-once?*", "*1 failed*"])


def test_a_target_is_held_to_its_own_goldens_which_are_kept_apart(project):
    project.case(expect=TIMED)
    project.update()
    ours = files(project)
    project.target("mine", slower)
    project.target("yours", unchanged)
    missing = run(project, GOLDEN)
    missing.assert_outcomes(failed=1)
    missing.stdout.fnmatch_lines(
        [f"*mine has no golden for this cell: {MINE} *", "To accept*--snapshot-update*=golden*"]
    )
    assert files(project) == ours

    assert update(project).ret == update(project, "yours").ret == 0
    assert files(project).keys() == {*ours, MINE, "golden-yours/a.vllm.jsonl"}
    assert files(project).items() >= ours.items()
    assert run(project, GOLDEN).ret == project.run().ret == 0

    project.target("mine", unchanged)
    before, changed = files(project), run(project, GOLDEN)
    changed.assert_outcomes(failed=1)
    changed.stdout.fnmatch_lines([f"?golden? {MINE}: *t_ms is 24.0 in golden and 12.0 in mine*"])
    assert files(project) == before
    update(project).stdout.fnmatch_lines([f"updated {MINE}"])


def test_an_own_golden_whose_case_is_gone_is_reported_and_kept(project):
    project.case("a")
    gone = project.case("b")
    project.target("mine", slower)
    project.target("yours", slower)
    assert update(project).ret == update(project, "yours").ret == 0
    project.write("golden-mine/builtin/dropped.vllm.jsonl", files(project)[MINE])
    project.run(".", GOLDEN, targets=["mine"]).assert_outcomes(passed=3)

    gone.unlink()
    before, result = files(project), project.run(".", GOLDEN, "--snapshot-update", targets=["mine"])
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["rm -- golden-mine/b.vllm.jsonl"])
    assert files(project) == before


def test_goldens_of_built_in_cases_go_into_the_project(project):
    project.write(".venv/_data/fixtures/area/b.case.yaml", project.case().read_text())
    project.target("mine", slower)
    assert project.update(GOLDEN, "--conformance-builtin").ret == pytest.ExitCode.USAGE_ERROR
    project.run(GOLDEN, "--snapshot-update", targets=["mine"]).assert_outcomes(passed=2)
    assert files(project).keys() == {MINE, "golden-mine/builtin/area/b.vllm.jsonl"}
    assert list(project.built_in.iterdir()) == [project.built_in / "fixtures"]


def test_a_wrong_log_never_becomes_an_own_golden(project):
    project.case()
    project.target("mine", finishes_twice)
    update(project).stdout.fnmatch_lines([f"{MINE} was not written, because the log is wrong.", "*1 failed*"])
    assert files(project) == {}


def test_a_wrong_second_run_fails_the_update(project):
    runs = count()

    def leaks_now_and_then(log):
        log.events[-1]["used_blocks"] = next(runs)

    project.case()
    project.target("mine", leaks_now_and_then)
    update(project).stdout.fnmatch_lines([f"{MINE} was not written, because a second run is wrong.", "*1 failed*"])
    assert files(project) == {}


def test_two_targets_cannot_share_their_goldens(project):
    project.case()
    for name in ("old.py", "new.py"):
        project.write(name, "CAPABILITIES = {'system': 'mine'}\nmain = print\n")
    result = project.run("fixtures", GOLDEN, "--snapshot-update", targets=["python:old.py", "python:new.py"])
    result.stderr.fnmatch_lines(["*python:old.py and python:new.py would share the goldens in golden-mine*"])


def test_fitted_cases_never_replace_the_replayers_goldens(project):
    project.case()
    project.update()
    before = files(project)
    project.write("mine.yaml", "rules: spec\nfeatures: [prefix caching, closed loop]\nlimits: {block_size: 8}")
    assert project.update("--conformance-capabilities=mine.yaml").ret == pytest.ExitCode.USAGE_ERROR
    assert files(project) == before


@pytest.mark.parametrize("clock", ["real", "virtual"])
def test_only_what_repeats_is_stored(project, clock):
    runs = count(1)

    def unsteady(log):
        factor = next(runs)
        log.header["clock"] = clock
        for event in log.events:
            event["t_ms"] *= factor

    project.case(expect="{requests: [{id: warm, status: completed}]}")
    project.target("mine", unsteady)
    assert update(project).ret == 0
    before = files(project)
    events = list(map(json.loads, before[MINE].splitlines()[1:]))
    assert {event["t_ms"] for event in events} == {0}
    assert [event["reused_input_tokens"] for event in events if event["kind"] == "admitted"] == [0, 8]
    assert (run(project, GOLDEN).ret, update(project).ret, files(project)) == (0, 0, before)

    (project.root / MINE).write_text(before[MINE].replace('"reused_input_tokens":8', '"reused_input_tokens":4'))
    run(project, GOLDEN).stdout.fnmatch_lines(["*reused_input_tokens is 4 in golden and 8 in mine*"])


def test_reuse_that_does_not_repeat_is_left_out(project):
    runs = count()

    def forgets_now_and_then(log):
        for change in (real_clock, hides("kv_stored"), hides("kv_removed")):
            change(log)
        del log.header["pools"]["agg"]["prefix_caching"]  # So no invariant says what must be reused.
        admission = next(event for event in log.events if event.get("reused_input_tokens"))
        admission["reused_input_tokens"] = 4 if next(runs) == 1 else 8

    project.case(expect="{requests: [{id: warm, status: completed}]}")
    project.target("mine", forgets_now_and_then)
    assert update(project).ret == run(project, GOLDEN).ret == 0
    assert "admitted" not in files(project)[MINE]


def test_a_kind_of_event_that_the_golden_lacks_is_a_change(project):
    def without_admissions(log):
        del log.header["observes"]
        log.events[:] = [event for event in log.events if event["kind"] != "admitted"]

    project.case(expect="{requests: [{id: warm, status: completed}]}")
    project.target("mine", without_admissions)
    assert update(project).ret == 0
    project.target("mine", lambda log: log.header.pop("observes"))
    run(project, GOLDEN).assert_outcomes(failed=1)


def test_the_reuse_of_requests_that_overlap_on_a_real_clock_is_not_stored(project):
    case = project.case(expect="{requests: [{id: warm, status: completed}]}")
    case.write_text(case.read_text().replace("max_in_flight: 1", "max_in_flight: 2"))
    project.target("mine", real_clock)
    assert update(project).ret == 0
    assert [json.loads(line)["kind"] for line in files(project)[MINE].splitlines()[1:]] == ["terminal"] * 2


@pytest.mark.parametrize(("target", "golden"), [("mine", MINE), ("offline", "golden/a.vllm.jsonl")])
@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"target": "yours"}, "*:1: the golden is of another target*yours*"),
        ({"version": 2}, "*:1: *version 2*upgrade*"),
    ],
)
def test_a_golden_of_another_target_or_format_is_neither_used_nor_replaced(project, target, golden, header, message):
    project.case()
    project.target("mine", slower)
    update(project, target)
    first, rest = (project.root / golden).read_text().split("\n", 1)
    project.write(golden, json.dumps(json.loads(first) | header) + "\n" + rest)
    before = files(project)
    for result in (run(project, GOLDEN, target=target), update(project, target)):
        result.assert_outcomes(failed=1)
        result.stdout.fnmatch_lines([message])
    assert files(project) == before


def test_a_golden_of_another_version_is_compared_and_not_replaced(project):
    project.case()
    project.target("mine", of_version("1.0"))
    update(project)
    before, message = files(project), "*of version *1.0*, and this is version *1.1*rm -r -- golden-mine"
    project.target("mine", of_version("1.1"))
    run(project, GOLDEN).stdout.fnmatch_lines([message, "*1 passed*"])
    project.target("mine", of_version("1.1", slower))
    for result in (run(project, GOLDEN), update(project)):
        result.stdout.fnmatch_lines([message, "*1 failed*"])
    assert files(project) == before


@pytest.mark.parametrize(
    "damage", [lambda text: text + "<<<<\n", lambda text: "", lambda text: text[: text.index("\n") + 1]]
)
def test_a_damaged_own_golden_fails_and_can_be_regenerated(project, damage):
    project.case()
    project.target("mine", slower)
    update(project)
    before = files(project)
    project.write(MINE, damage(before[MINE]))
    run(project, GOLDEN).stdout.fnmatch_lines([f"?golden? {MINE}*", "*1 failed*"])
    assert (update(project).ret, files(project)) == (0, before)


def test_two_targets_are_compared_with_each_other_and_not_with_the_replayer(project):
    project.case(expect=TIMED)
    for name, change in (("mine", slower), ("alike", slower), ("other", unchanged), ("wrong", finishes_twice)):
        project.target(name, change)
    run(project, "--conformance-against=alike").assert_outcomes(passed=1)
    differs = run(project, "--conformance-against=other")
    differs.stdout.fnmatch_lines(["*12.0 in other and 24.0 in mine*", "Reproduce: *-against=other *", "*1 failed*"])
    assert run(project, "--conformance-against=mine", target="offline").ret == pytest.ExitCode.TESTS_FAILED
    assert run(project, "--conformance-against=other", target="offline").ret == 0
    unjudged = run(project, "--conformance-against=wrong")
    unjudged.stdout.fnmatch_lines(["*the reference is wrong itself: wrong breaks ends-once"])
    assert unjudged.ret == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--conformance-against=goldens"], "*unknown target 'goldens'*`golden` and `none`*"),
        ([NONE, "--snapshot-update"], "*--snapshot-update needs*"),
        ([GOLDEN, "--conformance-level=timing"], "*needs another target to compare with*"),
    ],
)
def test_options_that_make_no_sense_are_refused(project, arguments, message):
    result = project.run(*arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])
