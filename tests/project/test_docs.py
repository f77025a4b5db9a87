"""The manual's Python blocks run, its links lead somewhere, and it covers every public name."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import funcshard as fs
from tests.support.device import ON_GPU

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    """Those marked `py` are fragments."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if ON_GPU and page.name == "lightning.md":  # With several GPUs, it starts its script again.
        Path("page.py").write_text("\n".join(blocks(page)))
        result = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page)):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [*fs.__all__, *(f"optim.{name}" for name in fs.optim.__all__)]
    assert [name for name in names if not re.search(rf"`fs\.{name}\b", reference)] == []
