"""The manual's code runs, and its links lead somewhere."""

import os
import re
import runpy
from pathlib import Path
from unittest.mock import patch

import pytest
from stand_ins import write_stand_ins

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {page: re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S) for page in PAGES}


@pytest.mark.newest
@pytest.mark.parametrize("page", [page for page in PAGES if CODE[page]], ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore")
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    write_stand_ins(tmp_path)
    (tmp_path / "page.py").write_text("\n".join(CODE[page]), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):  # trainers leave their settings there
        runpy.run_path("page.py", run_name="__main__")


def test_the_chart_shows_the_current_figures():
    chart = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))["chart"]
    assert (ROOT / "docs" / "steps.svg").read_text(encoding="utf-8").strip() == "".join(chart())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
