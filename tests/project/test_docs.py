"""The manual's code runs, its links lead somewhere, and it covers every public name.

A page's `python` blocks need only those before them. Its `py` blocks are fragments, which also need
what `fragments.py` gives them, and its `ipython` blocks are a notebook's cells.
"""

import re
import shlex
from contextlib import chdir, closing, nullcontext
from pathlib import Path

import pytest

import funcshard as fs
from funcshard.__main__ import main
from tests.support.kernel import Kernel
from tests.support.pool import run_on

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, kind="python"):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(kind):
    chosen = [page for page in PAGES if blocks(page, kind)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def run(page, kind, folder):
    namespace, surroundings = {"__name__": "__main__"}, nullcontext()
    with chdir(folder):
        if kind == "py":
            from tests.project.fragments import GIVEN, trainers

            namespace, surroundings = namespace | GIVEN[page.name](), trainers.sandbox()
        with surroundings:
            for number, block in enumerate(blocks(page, kind)):
                exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
        for line in re.findall(r"^funcshard (.*)", "".join(blocks(page, "sh")), re.MULTILINE):
            main(shlex.split(line))


@pages_with("python")
def test_the_blocks_of_a_page_run_in_order(page, tmp_path):
    if page.name == "long-sequences.md":
        run_on(2, run, page, "python", tmp_path)
    else:
        run(page, "python", tmp_path)


@pytest.mark.cpu("Lightning and Trainer would take all GPUs")
@pages_with("py")
def test_the_fragments_of_a_page_run_in_order(page, tmp_path):
    if page.name == "clusters.md":
        run_on(2, run, page, "py", tmp_path)
    else:
        run(page, "py", tmp_path)


@pages_with("ipython")
def test_the_cells_of_a_page_run_in_a_kernel(page, tmp_path):
    with closing(Kernel(tmp_path)) as kernel:
        kernel.run(f"import sys; sys.path.insert(0, {str(ROOT)!r})")
        for block in blocks(page, "ipython"):
            kernel.run(block)


def test_there_is_no_other_kind_of_code():
    kinds = {kind for page in PAGES for kind in re.findall(r"^```(\w+)", page.read_text(), re.M)}
    assert kinds <= {"python", "py", "ipython", "diff", "sh", "text"}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference/api.md").read_text()
    names = [*fs.__all__, *(f"optim.{name}" for name in fs.optim.__all__)]
    assert [name for name in names if not re.search(rf"`fs\.{name}\b", reference)] == []
