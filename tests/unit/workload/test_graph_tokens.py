import harness
from tests.unit.workload.support import written


def test_in_a_graph_hash_ids_become_tokens_in_order_of_request_id(tmp_path):
    """So the output token 1 matches the id 8 of `b`, though that is the first in the file."""
    rows = [
        {"request_id": "b", "wait_for": ["a"], "input_length": 9, "output_length": 1, "hash_ids": [8, 9, 9]},
        {"request_id": "a", "input_length": 4, "output_length": 5, "hash_ids": [7], "output_token_ids": [1] * 5},
        {"request_id": "c", "wait_for": ["b"], "input_length": 9, "output_length": 1, "hash_ids": [7, 8, 9]},
    ]
    replay = harness.replay(written(tmp_path, rows), trace_block_size=4, extra_engine_args={"block_size": 4})
    assert [row["reused_input_tokens"] for row in replay.rows()] == [0, 0, 8]
