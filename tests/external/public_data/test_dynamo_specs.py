import re

from harness.spec.loading.documents import parse_document
from harness.workload.scenario import load_scenario
from tests.external.public_data.support import shared


def test_dynamos_own_documents_load_unchanged():
    texts = re.findall("```json\n(.*?)```", shared("behaviour/replay-spec.md").read_text(encoding="utf-8"), re.DOTALL)
    aggregated, disaggregated = (load_scenario(parse_document(text, "f.json")) for text in texts)
    assert [r.id for r in aggregated.requests] == ["greeting", "follow-up", "bulk"]
    assert [r.output_length for r in disaggregated.requests] == [2, 4, 1]
    assert [pool.gpus_per_worker for pool in disaggregated.spec.pools] == [4, 1]
    assert aggregated.warnings == disaggregated.warnings == ()
