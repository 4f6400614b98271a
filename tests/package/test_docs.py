"""The manual's code runs, its links and commands exist, and its figures are the saved ones."""

import re

import pytest
from helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def code_in(page, language):
    return [code for kind, code in FENCED.findall(page.read_text()) if kind == language]


def over(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.slow
@over([page for page in PAGES if code_in(page, "python")])
def test_code_runs(page, tmp_path):
    """A page's blocks make one script, in which every assert must hold."""
    script = "\n".join([f"import os; os.chdir({str(tmp_path)!r})", *code_in(page, "python")])
    for library in filter(script.__contains__, ("transformers", "torchao")):
        pytest.importorskip(library)
    (tmp_path / "page.py").write_text(script)
    promised = re.findall(r"^# -> (.*)$", script, re.M)
    assert run_python(tmp_path / "page.py").splitlines() == promised


@over(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in headings]


def test_make_targets_exist():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))
    text = "".join(page.read_text() for page in PAGES)
    assert {"demo", "test"} <= set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.M)) <= targets


def test_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_tables_come_from_the_saved_results():
    assert run_python(ROOT / "bench/figures.py", "--check") == "The tables are current.\n"
