"""Every relative link and anchor in the documentation resolves."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("models/**/*.md")])


def read_prose(page_path):
    return re.sub(r"^```.*?^```", "", page_path.read_text(), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page_path):
    """Return GitHub's anchors: each lower-case heading without punctuation, with hyphens for spaces."""
    headings = re.findall(r"^#+ (.+)", read_prose(page_path), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(page_path):
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page_path)):
        path, _, anchor = link.partition("#")
        target = page_path.parent / path if path else page_path
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_missing_file_and_missing_anchor_are_reported(tmp_path):
    page_path = tmp_path / "page.md"
    page_path.write_text("# The `auto` attack\n[a](#the-auto-attack) [b](page.md#missing) [c](missing.md)\n")
    assert find_broken_links(page_path) == ["page.md#missing", "missing.md"]
