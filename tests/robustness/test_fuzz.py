"""The quick share of `python -m benchmarks.fuzz`."""

import pytest

from tests.robustness.fuzzing import READERS, is_taken

SEEDS = {"frames": 500, "trace": 80, "recording": 3, "case": 20, "known": 10}


@pytest.mark.parametrize("reader", READERS)
def test_a_damaged_file_is_taken_or_refused_with_no_traceback_and_no_hang(reader, tmp_path):
    outcomes = {is_taken(reader, seed, tmp_path) for seed in range(SEEDS.get(reader, 40))}
    assert False in outcomes
