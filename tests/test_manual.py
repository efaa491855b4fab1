"""The manual's links resolve, and it shows every public name."""

import importlib
import re

import pytest

from tests.launch import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_one_place(page):
    assert links(page)
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.is_file(), link
        assert not anchor or anchors(target).count(anchor) == 1, link


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((docs/\S+\.md)\)", prose(ROOT / "README.md"))
    assert listed and sorted(ROOT / name for name in listed) == PAGES[2:]


def test_the_pages_that_the_source_names_exist():
    folders = ("conf", "executor", "frontend", "models", "tools")
    files = [
        path for folder in folders for end in ("py", "yaml") for path in (ROOT / folder).rglob(f"*.{end}")
    ]
    named = {name for path in files for name in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))}
    assert named and not [name for name in named if not (ROOT / name).is_file()]


@pytest.mark.parametrize("module", ["lockstep", "lockstep.executor", "lockstep.models"])
def test_the_public_names_are_those_that_the_manual_lists(module):
    (row,) = re.findall(rf"(?m)^\| `{re.escape(module)}` \|(.*)", prose(ROOT / "docs/python-api.md"))
    assert sorted(re.findall(r"`(\w+)`", row)) == sorted(importlib.import_module(module).__all__)
