import pytest

from tests.integration.plugin.support import real_clock

TIGHT = "--conformance-absolute-tolerance-ms=1"


def on_a_busy_host(log):
    real_clock(log)
    log.header["lateness_ms"] = 500


@pytest.mark.parametrize(
    ("change", "option", "outcome", "text"),
    [
        (real_clock, "--conformance-level=timing", "passed", "theirs"),
        (real_clock, TIGHT, "failed", f"{TIGHT}.0"),
        (on_a_busy_host, TIGHT, "not observable", "too busy"),
    ],
)
def test_the_timing_level(project, change, option, outcome, text):
    project.case()
    project.target("theirs", change)
    result = project.run(option, "fixtures", targets=["theirs"])
    assert f" 1 {outcome} in " in result.outlines[-1]
    assert text in result.stdout.str()
    assert (result.ret == 0) == (outcome == "passed")


def test_a_url_loses_its_password(project):
    project.case()
    result = project.run("--collect-only", "fixtures", targets=["http://me:hunter2@127.0.0.1"])
    assert "127.0.0.1" in result.stdout.str()
    assert "hunter2" not in result.stdout.str()
