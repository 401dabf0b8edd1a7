import pytest

from harness.errors import InputError
from harness.tools.sweep.grid import read_axes


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1..3,8,2", (1, 2, 3, 8)),
        ("2..7:2", (2, 4, 6)),
        ("1..20:x2", (1, 2, 4, 8, 16)),
        ("0.1..0.3:0.1", (0.1, 0.2, 0.3)),
        ("vllm, true,null,../a.json", ("vllm", True, None, "../a.json")),
        ('["a,b", "7"]', ("a,b", "7")),
        ('{"a":1,"b":2},{}', ({"a": 1, "b": 2}, {})),
    ],
)
def test_values(text, values):
    assert read_axes([f"num-workers={text}"])[0].values == values


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["num-workers"], "must be NAME=VALUES"),
        (["num-workers=1,,2"], "empty value"),
        (["num-workers=[]"], "no values"),
        (["num-workers=8..1"], "must rise"),
        (["num-workers=1..8:0"], "must rise"),
        (["num-workers=0..8:x2"], "must rise"),
        (["num-workers=1..8:x1"], "must rise"),
        (["num-workers=1..8..2"], "a range is written"),
        (["num-workers=1..999999999999"], "more than 10,000 values"),
        (["num-workers=1..200", "max_num_seqs=1..200"], "40,000 points"),
        (["num-worker=1"], "did you mean `num_workers`"),
        (["engine-type=vllm,sglang"], "vary the spec's field for it, `backend`"),
        (["startup_time=1,10"], "`topology.workers.startup_delay_ms`"),
        (["max_num_seqs=1", "engine.rank.max_num_seqs=2"], "varied twice"),
        (["requests[0].input_tokens=1"], "cannot be varied"),
    ],
)
def test_bad_axes(texts, message):
    with pytest.raises(InputError, match=message):
        read_axes(texts)
