"""The generated parts of docs/reference/ say what the code says."""

import pytest

from docs.generate import PAGES, render
from harness.checks.invariants import INVARIANTS


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_reference_is_up_to_date(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- generated: " in text
    is_current = render(page) == text  # pytest's diff of two such pages is slow, and of no use.
    assert is_current, f"docs/reference/{page.name} is out of date; run `python docs/generate.py`"


def test_a_stale_part_is_replaced_and_the_written_text_is_kept(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Above.\n<!-- generated: invariants -->\n| `gone` | A former rule. |\n<!-- end -->\nBelow.\n")
    text = render(page)
    assert (text.startswith("Above.\n"), text.endswith("\nBelow.\n"), "`gone`" in text) == (True, True, False)
    assert [rule.id for rule in INVARIANTS.values() if f"| `{rule.id}` | {rule.sentence} |" not in text] == []
