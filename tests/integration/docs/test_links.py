"""Links between the pages of the manual lead somewhere."""

import re

import pytest

from tests.integration.docs.commands import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them from headings."""
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def broken_links(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert list(broken_links(page)) == []


def test_the_readme_leads_to_every_page():
    assert {page for page in PAGES if page.parent != ROOT} <= {ROOT / link for link in links(ROOT / "README.md")}


def test_every_page_that_the_code_names_exists():
    patterns = ("harness/**/*.py", "tests/**/*.py", "benchmarks/*.py", "fixtures/**/*.yaml", "examples/*.*", "*.toml")
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    named = {name for file in files for name in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert sorted(name for name in named if not (ROOT / name).exists()) == []


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_every_module_and_folder_that_a_contributor_is_sent_to_exists(name):
    # A recipe's new module follows the word "As".
    paths = re.findall(r"(?<!As )`([\w/]+(?:\.py|/))`", prose(ROOT / name))
    assert paths
    assert [path for path in paths if not any((ROOT / top / path).exists() for top in ("", "harness"))] == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `b`'s c\n```sh\n# comment\n```\n[1](#a-bs-c) [2](a.md#comment) [3](b.md) [4](a.md)\n")
    assert list(broken_links(page)) == ["a.md#comment", "b.md"]
