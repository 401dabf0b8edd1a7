"""The built-in suite catches each mended bug of vLLM that `vllm_bugs.py` puts back."""

import pytest

from harness.targets.environments import built_python
from tests.external.real import vllm_bugs
from tests.external.real.put_back import PatchedTarget, cells_of

TARGET = "vllm-scheduler"
pytestmark = pytest.mark.skipif(not built_python(TARGET), reason=f"needs `harness setup {TARGET}`")

CAUGHT_BY = {
    "pr9629_abort_frees_nothing": ("vllm-async/abort-before-its-pass", "workers-drained"),
    "pr11186_full_hit_recomputes_one_token": ("vllm-async/returns-at-once", "no-stall"),
    "pr18632_nothing_to_read_tells_nobody": ("vllm-faults/recompute-is-owed-blocks-async", "decode-needs-activation"),
    "pr23713_victim_stays_in_the_batch": ("vllm-async/priority-victim-in-batch", "no-stall"),
    "pr25067_abort_frees_held_blocks": ("defects/vllm-failed-read-holds-source", "no-stall"),
    "pr26012_abort_leaks_an_id": ("vllm-faults/abort-on-source-async", "workers-drained"),
    "pr27922_step_beyond_max_tokens": ("vllm-async/last-token-takes-nothing", "exact"),
    "pr32255_abort_frees_under_a_read": ("vllm-faults/abort-during-read-async", "own-kv"),
    "pr37307_admits_by_the_first_chunk": ("vllm-async/preempted-between-chunks", "exact"),
    "pr41269_rejection_tells_nobody": ("vllm-handoff/max-model-len-async", "source-hears"),
    "pr41383_waiting_does_not_renew": ("vllm-faults/heartbeats-keep-the-lease", "expect"),
    "pr43433_idle_source_stops_polling": ("defects/vllm-failed-read-holds-source", "workers-drained"),
    "pr45357_frees_under_a_pass": ("vllm-faults/abort-decoding-async", "own-kv"),
    "pr48245_late_token_of_a_victim": ("vllm-async/ends-while-preempted", "no-stall"),
    "pr49206_victim_shifts_the_queue": ("vllm-async/priority-victim-passed-over", "exact"),
    "pr49675_preempts_for_nothing": ("vllm-handoff/no-victim-in-flight-async", "exact"),
    "pr50789_renewed_lease_shields_later_ones": ("vllm-faults/leases-end-out-of-order", "lease-ends"),
}
"""A case, and a rule that the bug breaks there."""


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return PatchedTarget(TARGET, vllm_bugs, tmp_path_factory.mktemp("vllm"))


@pytest.mark.parametrize("bug", vllm_bugs.BUGS)
def test_the_suite_catches_it(target, bug):
    case, rule = CAUGHT_BY[bug]
    cell = next(cell for name, cell in cells_of(TARGET).items() if name.startswith(f"{case}."))
    assert target.judge(cell).failures == []
    assert rule in {place.rule for place in target.judge(cell, bug).broken}
