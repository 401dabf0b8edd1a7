"""Bugs in releasing the turns of a session and the requests of a graph."""

from dataclasses import replace

from harness.workload.release import GraphReleaser, SessionReleaser
from tests.oracles.faulty.planting import bug


@bug(SessionReleaser, "ended", "waits-kept", "workloads/sessions.*")
def wait_counted_from_the_start_of_the_run(releaser, original, request, now, *end):
    original(releaser, request, 0.0, *end)


@bug(GraphReleaser, "meet_dependencies", "released-when-due", "workloads/graph.*")
def dependency_noticed_late(releaser, original, request, trigger, now):
    original(releaser, request, trigger, now + 1)


@bug(SessionReleaser, "ended", "failure-stops-the-rest", "workloads/failed-turn.*")
def session_goes_on_after_a_failure(releaser, original, request, now, status, output_length):
    original(releaser, request, now, "completed", output_length)


@bug(GraphReleaser, "ended", "failure-stops-the-rest", "workloads/failed-play.*")
def play_goes_on_after_a_rejection(releaser, original, request, now, status, output_length):
    original(releaser, request, now, "completed", output_length)


@bug(SessionReleaser, "ended", "prompt-extends", "workloads/delta.*")
def prompt_forgets_a_token(releaser, original, request, *end):
    original(releaser, replace(request, input_length=request.input_length - 1), *end)
