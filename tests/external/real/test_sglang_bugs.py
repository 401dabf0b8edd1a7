"""The built-in suite catches each mended bug of SGLang that `sglang_bugs.py` puts back."""

import re

import pytest

from harness.targets.environments import built_python
from tests.external.real import sglang_bugs
from tests.external.real.put_back import PatchedTarget, cells_of

TARGET = "sglang-scheduler"
pytestmark = pytest.mark.skipif(not built_python(TARGET), reason=f"needs `harness setup {TARGET}`")

CAUGHT_BY = {
    "pr984_chunk_makes_no_progress_without_a_tree": ("sglang-1.0/aggregated/caching-off", "no-stall"),
    "pr4977_retraction_leaks_the_prompts_last_page": ("sglang-1.0/mixed/aggregated-overlap-9-faults", "no-stall"),
    "pr7196_victim_asks_for_a_second_transfer": ("sglang-1.0/handoff/retraction-overlap", "end-has-cause"),
    "pr7397_budget_counts_tokens_not_pages": ("sglang-1.0/aggregated/forecast-keeps-prefix-of-others", "exact"),
    "pr7434_forecast_forgets_generated_tokens": ("sglang-1.0/aggregated/forecast-keeps-shared-prefix", "no-stall"),
    "pr8352_abort_misses_the_handoff_queues": ("sglang-1.0/faults/cancel-in-transfer", "exact"),
    "pr9817_abort_leaks_transferred_kv": ("sglang-1.0/faults/cancel-waiting-to-join", "no-stall"),
    "pr9989_retraction_stops_too_soon": ("sglang-1.0/aggregated/retracts-until-it-fits", "no-stall"),
    "pr11981_retraction_leaks_the_slot_in_flight": ("sglang-1.0/mixed/aggregated-overlap-8-faults", "no-stall"),
    "pr12206_first_token_cannot_stop": ("sglang-1.0/handoff/one-token", "output-bounded"),
    "pr17483_abort_leaks_a_metadata_buffer": ("sglang-1.0/faults/cancel-source-waiting", "workers-drained"),
    "pr18705_abort_misses_the_retracted_queue": ("sglang-1.0/faults/cancel-retracted", "exact"),
    "pr19881_last_request_takes_the_scheduler_down": ("defects/sglang-chunk-starves-decode", "no-stall"),
    "pr22495_admission_omits_the_spare_page": ("sglang-1.0/aggregated/admission-boundary", "exact"),
    "pr23006_chunk_waits_for_its_own_slot": ("sglang-1.0/aggregated/chunk-holds-a-slot", "exact"),
    "pr23138_empty_batch_stays_full": ("sglang-1.0/aggregated/no-output-frees-slots", "no-stall"),
    "pr25126_output_is_not_cut_to_the_pool": ("limits/output-beyond-estimate", "output-complete"),
    "pr33794_resuming_counts_tokens_not_pages": ("sglang-1.0/handoff/resuming-counts-pages", "exact"),
    "pr35049_abort_frees_pages_under_a_transfer": ("sglang-1.0/faults/late-answer", "exact"),
}
"""A case, and a rule that the bug breaks there."""


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return PatchedTarget(TARGET, sglang_bugs, tmp_path_factory.mktemp("sglang"))


def cell_of(case):
    return next(cell for name, cell in cells_of(TARGET).items() if name.startswith(f"{case}."))


@pytest.mark.parametrize("bug", sglang_bugs.BUGS)
def test_the_suite_catches_it(target, bug):
    case, rule = CAUGHT_BY[bug]
    cell = cell_of(case)
    assert target.judge(cell).failures == []
    assert rule in {place.rule for place in target.judge(cell, bug).broken}


@pytest.mark.parametrize(
    ("fault", "case", "words"),
    [
        ("resumes_without_its_kv", "handoff/retraction", r"a pass read slot \d+, which was never computed"),
        ("abort_frees_a_shared_page", "aborts/shared-prefix", r"a pass read slot \d+, which is free"),
        ("sends_its_pages_backwards", "handoff/plain", r"the transfer read slot \d+, which holds the KV of other"),
        ("sends_a_chunk_during_its_pass", "handoff/chunked-twins-overlap", "while a pass was still writing it"),
        ("hands_on_another_token", "handoff/plain", "fed tokens that are not its own"),
    ],
)
def test_each_misuse_of_kv_is_seen(target, fault, case, words):
    broken = target.judge(cell_of(f"sglang-1.0/{case}"), fault).broken
    assert any(place.rule == "own-kv" and re.search(words, place.message) for place in broken), broken
