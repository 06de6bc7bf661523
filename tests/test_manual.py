"""The manual's links lead somewhere, and its first kernel does what the page says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from devices import SM90

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_getting_started(tmp_path, monkeypatch):
    SM90.select(monkeypatch)
    page = (ROOT / "docs/getting-started.md").read_text()
    (program,), (excerpt,) = (
        re.findall(rf"{start}\n(.*?)```", page, re.DOTALL) for start in ("```python", r"\n\.\.\.")
    )

    def explain(text):
        (tmp_path / "first.py").write_text(text)
        command = [sys.executable, "-m", "headrace", "explain", "first.py"]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout

    printed = explain(program)
    assert printed.startswith("[4000. 4000. 4000. 4000.]\n") and excerpt in printed
    assert "OutOfBoundsError" in explain(program.replace(", at < n", ""))
    followed = explain(program.replace("range(0, n, BLOCK)", "tl.range(0, n, BLOCK, num_stages=3)"))
    assert re.search(r"`(pipelining: .*?)`", page)[1] in followed
