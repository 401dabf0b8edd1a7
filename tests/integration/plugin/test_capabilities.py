"""Declared capabilities: reading them, fitting cases to them, and holding a target to them."""

import shlex
from functools import cache

import pytest
from click.testing import CliRunner

from harness.cli import cli
from harness.conformance import layout, promises
from harness.conformance.cases import load_cells
from harness.conformance.fitting import fit
from harness.conformance.subject import NONE, Subject, prepare
from harness.errors import UnsupportedError
from harness.events.log import EventLog
from harness.spec.capabilities import declare
from harness.spec.features import FEATURES
from harness.targets.offline import OfflineTarget
from harness.util.package_data import built_in
from harness.workload.scenario import load_scenario, self_contained
from tests.integration.plugin.support import RACY, case_text, real_clock, slower, unchanged

ENOUGH = "features: [prefix caching, closed loop]\n"
ENDS = "terminal: [status, output_length]"


def run(project, declared, change=slower):
    project.target("mine", change)
    project.write("mine.yaml", declared)
    return project.run("fixtures", "--conformance-capabilities=mine.yaml", targets=["mine"])


@cache
def cell(name):
    return load_cells(built_in("fixtures") / "any-engine" / f"{name}.case.yaml")[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("features: [closed loop\n", "*mine.yaml:2*"),
        ("system: a\nfeatures: [prefix cashing]\n", "*mine.yaml:2: features?0?: *prefix caching*"),
        ("features: []\nlimit: {}\n", "*mine.yaml:2: limit: *limits*"),
        ("limits: {block_size: big}\n", "*mine.yaml:1: limits.block_size: *"),
        ("limits: {block_size: {min: 5, max: 7, multiple_of: 4}}\n", "*limits.block_size: no value lies in this range"),
        (f"features: []\nevents:\n  {ENDS}\n  admitted: [reuse]\n", "*mine.yaml:4: events.admitted?0?: *reused_input*"),
        (f"features: []\nevents:\n  {ENDS}\n  admited: []\n", "*mine.yaml:4: events.admited*"),
        ("features: []\nrules: sglang-1.0\n", "*engine_types: sglang-1.0 has no vllm engine"),
        ("features: []\nversion: 2\n", "*mine.yaml:2: version: *upgrade*"),
    ],
)
def test_a_garbled_file_is_refused_with_its_line(project, text, message):
    project.case()
    result = run(project, text)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])
    for command in (["validate"], ["hunt", "--against=live", "--capabilities"]):
        outcome = CliRunner().invoke(cli, [*command, "mine.yaml"], catch_exceptions=False)
        assert outcome.exit_code == 2
        pytest.LineMatcher(outcome.output.splitlines()).fnmatch_lines([message])


def test_a_system_with_its_own_rules_is_not_failed_for_those_of_another(project):
    project.case(expect="{events: [{kind: first_token, at_ms: [12, 26]}], requests: [{id: warm, first_reuse: 8}]}")
    run(project, ENOUGH).stdout.fnmatch_lines(["mine has rules of its own, so it was not compared*", "*1 passed*"])
    run(project, ENOUGH + "rules: vllm-0.36").assert_outcomes(failed=1)


def test_the_summary_names_the_addition_that_unlocks_the_most(project):
    for name in "ab":
        project.case(name)
    project.case("c", expect="{requests: [{id: warm, status: completed}]}")
    project.case("d", expect="{requests: [{id: warm, status: completed}]}", extra="needs: [LRU eviction]\n")
    project.case("e", extra="needs: [LRU eviction]\n")
    run(project, "features: [closed loop]").stdout.fnmatch_lines(
        [
            "*the most on mine: `features: prefix caching`, for 2 cells. Next: `features: LRU eviction` (1).",
            "*1 passed*",
        ]
    )


@pytest.mark.parametrize(("target", "advised"), [("mine", True), ("http://127.0.0.1:1", False)])
def test_a_server_is_not_advised_to_get_a_virtual_clock(project, target, advised):
    project.case(extra=RACY)
    project.case("needs-more", extra=f"{RACY}needs: [LRU eviction]\n")
    project.target(target, real_clock)
    project.write("mine.yaml", ENOUGH + "clock: real")
    said = project.run("fixtures", "--conformance-capabilities=mine.yaml", targets=[target]).stdout.str()
    assert ("`clock: virtual`, for 1 cell.\n" in said, "One addition" in said) == (advised, advised)


def without_admissions(log):
    log.events[:] = [event for event in log.events if event["kind"] != "admitted"]
    del log.header["observes"]["admitted"]


def stands_still(log):
    for event in log.events:
        event["t_ms"] = 0.0


def refuses(log):
    raise UnsupportedError("not today")


@pytest.mark.parametrize(
    ("declared", "change", "message"),
    [
        ("clock: virtual", real_clock, "*declares the clock virtual, and its log has real"),
        ("", stands_still, "*its virtual clock stands still*"),
        ("system_version: '7'", unchanged, "*declares the target_version 7*"),
        (f"events: {{admitted: [], {ENDS}}}", without_admissions, "*declares `admitted` events, and its log has none"),
        ("", refuses, "*needs nothing that mine does not declare, but not today"),
    ],
)
def test_a_capability_that_the_log_does_not_bear_out_fails(project, declared, change, message):
    project.case(expect="{requests: [{id: warm, status: completed}]}")
    result = run(project, ENOUGH + declared, change)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"?capability? {message}"])


class Deaf:
    """An engine that ignores some settings."""

    def __init__(self, ignored):
        self.ignored = ignored

    def run(self, scenario):
        spec = self_contained(scenario)
        for setting in self.ignored:
            del spec["engine"]["rank"][setting]
        return OfflineTarget().run(load_scenario(spec))


@pytest.mark.parametrize(
    ("case", "feature", "settings", "finding"),
    [
        (
            "burst-stores-blocks",
            "speculative decoding",
            ["aic_nextn", "aic_nextn_accept_rates"],
            "?capability? *draft*",
        ),
        ("preemption-fifo", "fifo preemption", ["preemption_mode"], "?capability? *preempts newer first*is older"),
    ],
)
def test_a_declared_feature_whose_setting_is_ignored_fails(project, case, feature, settings, finding):
    project.write("mine.yaml", f"features: [prefix caching, {feature}]")
    arguments = str(built_in("fixtures") / f"engine/{case}.case.yaml"), "--conformance-capabilities=mine.yaml"
    project.stand_ins["mine"] = Deaf([])
    project.run(*arguments, targets=["mine"]).assert_outcomes(passed=1)
    project.stand_ins["mine"] = Deaf(settings)
    project.run(*arguments, targets=["mine"]).stdout.fnmatch_lines([finding, "*1 failed*"])


def test_drafts_that_may_all_be_rejected_do_not_test_speculation():
    names = "speculation", "burst-stores-blocks"
    cells = [load_cells(built_in("fixtures") / f"engine/{name}.case.yaml")[0] for name in names]
    tested = [promises.tested_claims(one, OfflineTarget().run(one.scenario)) for one in cells]
    assert ["features: speculative decoding" in claims for claims in tested] == [False, True]


def test_a_fifo_engine_that_admits_too_cautiously_to_preempt_is_neither_failed_nor_tested():
    (case,) = load_cells(built_in("fixtures") / "engine/preemption-fifo.case.yaml")
    spec = self_contained(case.scenario)
    spec["engine"]["rank"]["max_num_seqs"] = 1
    logs = [OfflineTarget().run(scenario) for scenario in (load_scenario(spec), case.scenario)]
    assert [list(promises.unkept_promises(declare({}), log, case.scenario)) for log in logs] == [[], []]
    assert ["features: fifo preemption" in promises.tested_claims(case, log) for log in logs] == [False, True]


class Crowded:
    """An engine that runs two requests at once, where the case allows one."""

    def __init__(self, lag_ms):
        self.lag_ms = lag_ms

    def run(self, scenario):
        spec = self_contained(scenario)
        spec["engine"]["rank"]["max_num_seqs"] = 2
        log = OfflineTarget().run(load_scenario(spec))
        log.header["pools"]["agg"]["max_num_seqs"] = 1
        events = [e | {"t_ms": e["t_ms"] + self.lag_ms * (e.get("request") != "cold")} for e in log.events]
        return EventLog(log.header, sorted(events, key=lambda event: event["t_ms"]))


@pytest.mark.parametrize(
    ("features", "lag_ms", "outcome"), [("slots", 1, "failed"), ("", 1, "passed"), ("", 0, "failed")]
)
def test_without_slots_only_a_pass_is_limited(project, features, lag_ms, outcome):
    case = project.case(expect="{requests: [{id: warm, status: completed}]}")
    case.write_text(case.read_text().replace("  max_in_flight: 1\n", "").replace("rank: {", "rank: {max_num_seqs: 1, "))
    project.write("mine.yaml", f"features: [{features}]")
    project.stand_ins["mine"] = Crowded(lag_ms)
    result = project.run("fixtures", "--conformance-capabilities=mine.yaml", targets=["mine"])
    result.assert_outcomes(**{outcome: 1})
    assert ("[max-num-seqs]" in result.stdout.str()) == (outcome == "failed")


@pytest.mark.parametrize(("pass_ms", "rules"), [(1, ["max-num-seqs"]), (0, [])])
def test_a_pass_is_limited_if_it_takes_time_even_where_no_worker_is_named(pass_ms, rules):
    scenario = cell("slots/one").scenario
    steps = (("arrived", 0), ("first_token", pass_ms))
    events = [{"t_ms": t_ms, "kind": kind, "request": r.id} for kind, t_ms in steps for r in scenario.requests]
    unkept = promises.unkept_promises(declare({}), EventLog({"clock": "virtual"}, events), scenario)
    assert [place.rule for place in unkept] == rules


def test_the_summary_names_what_is_declared_and_was_not_tested(project):
    project.write(".venv/_data/fixtures/a.case.yaml", case_text(extra="needs: [prefix caching]\n"))
    project.target("mine", slower)
    project.write(
        "mine.yaml", "features: [prefix caching, closed loop, scaling]\ntopologies: [aggregated, disaggregated]"
    )
    result = project.run("--conformance-capabilities=mine.yaml", targets=["mine"])
    result.stdout.fnmatch_lines(
        ["Declared by mine, and not tested*: `topologies: disaggregated`, `features: scaling`."]
    )


def test_a_prompt_that_needs_chunks_is_not_made_oversized():
    (first,) = load_cells(built_in("fixtures") / "first.case.yaml")
    features = ["prefix caching", "closed loop", "oversized requests"]
    declared = declare({"features": features, "limits": {"enable_chunked_prefill": False}})
    assert "no chunked prefill" in prepare(first, Subject("mine", "mine", OfflineTarget(), declared), NONE).refusal


def test_a_target_that_may_refuse_is_not_failed_for_it(project):
    project.case()
    run(project, ENOUGH + "may_refuse: true", refuses).stdout.fnmatch_lines(["*: 1 not observable*"])


def test_lengths_keep_their_place_at_the_edges_of_another_block():
    fitted = fit(cell("lengths/prompts-at-block-edges"), declare({"limits": {"block_size": 256}}))
    assert [request.input_length for request in fitted.cell.scenario.requests] == [255, 256, 257, 511, 512, 513]
    assert fitted.cell.scenario.spec.pools[0].rank.num_gpu_blocks == 64
    assert not fitted.lost


def test_a_case_about_memory_grows_to_fill_a_fixed_cache():
    fitted = fit(cell("memory/one-fits"), declare({"limits": {"block_size": 16, "num_gpu_blocks": 500}}))
    assert (fitted.cell.scenario.requests[0].input_length, fitted.lost) == (300 * 16, ())
    # Other cases stay small.
    fitted = fit(cell("slots/one"), declare({"limits": {"block_size": 16, "num_gpu_blocks": 500}}))
    assert (fitted.cell.scenario.requests[0].input_length, fitted.lost) == (24, ())


@pytest.mark.parametrize(
    ("name", "limits"), [("memory/one-fits", {"num_gpu_blocks": 10**6}), ("slots/one", {"max_num_seqs": 64})]
)
def test_a_case_that_loses_its_point_says_to_which_limit(name, limits):
    assert [loss.addition for loss in fit(cell(name), declare({"limits": limits})).lost] == [
        f"limits: {next(iter(limits))}"
    ]


@pytest.mark.parametrize(
    "limits", [{"block_size": 1}, {"block_size": 6}, {"block_size": 32, "num_gpu_blocks": 100}], ids=str
)
def test_an_engine_with_other_limits_gets_nearly_every_case_in_full(limits):
    declared = declare({"features": list(FEATURES), "faults": ["cancel"], "limits": limits})
    subject = Subject("mine", "mine", OfflineTarget(), declared)
    folder = built_in("fixtures") / "any-engine"
    names = [path.relative_to(folder).as_posix().partition(".")[0] for path in layout.cases_in(folder)]
    trials = {name: prepare(cell(name), subject, NONE) for name in names}
    short = {name: trial.refusal or trial.shortfall for name, trial in trials.items() if trial.needs}
    assert len(trials) - len(short) >= 75, short


@pytest.mark.parametrize(
    ("bug", "lacks", "status", "said"),
    [("", "", 0, "keeps the invariants"), ("+ 1", "", 1, "[max-num-seqs]"), ("+ 1", '"slots",', 1, "[max-num-seqs]")],
)
def test_a_hunt_holds_a_system_with_its_own_rules_to_the_invariants(project, bug, lacks, status, said):
    toy = (built_in("examples") / "python_adapter.py").read_text().replace(lacks, "")
    project.write("adapter.py", toy.replace("== self.max_num_seqs", f"== self.max_num_seqs {bug}"))
    seconds = 30 if bug else 4
    outcome = CliRunner().invoke(cli, ["hunt", "--against=python:adapter.py", f"--max-seconds={seconds}", "-j1"])
    assert (outcome.exit_code, said in outcome.output) == (status, True), outcome.output
    if bug:
        again = shlex.split(outcome.output.rpartition("Reproduce: pytest")[2])
        project.pytest(*again).stdout.fnmatch_lines(["?max-num-seqs?*", "*1 failed*"])
        project.write("adapter.py", toy)
        project.pytest(*again).stdout.fnmatch_lines(["1 cell held * to no expectation*", "*1 passed*"])
