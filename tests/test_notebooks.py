"""The notebooks, run from top to bottom in a real kernel, with less training."""

import re

import nbformat
import pytest

from tests.kernel import ROOT, Kernel

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """The notebooks share it, since their imports take longer than their training."""
    kernel = Kernel(tmp_path_factory.mktemp("notebooks"), timeout=280)
    yield kernel
    kernel.close()


def execute(name, kernel, checks="", **parameters):
    """What the notebook printed, and how many pictures it drew. `checks` runs as a last cell."""
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    for key, value in parameters.items():
        assert f"{key} = " in cell.source
        cell.source += f"\n{key} = {value!r}"
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    cells = [kernel.run(source) for source in ["%reset -f", *sources, checks]]
    pictures = sum("image/png" in display for cell in cells for display in cell.displays)
    return "".join(cell.printed for cell in cells), pictures


def test_the_notebooks_are_valid_and_stored_without_outputs():
    assert [path.stem for path in NOTEBOOKS] == ["diffusion", "lora", "tour"]
    for path in NOTEBOOKS:
        notebook = nbformat.read(path, as_version=4)
        nbformat.validate(notebook)
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells
        )


def test_the_tour_finds_the_wrong_labels(kernel):
    printed, pictures = execute("tour", kernel, STEPS=150)
    assert int(re.search(r"(\d+) of the 20 largest", printed)[1]) >= 14
    assert pictures == 2


def test_diffusion_learns_on_live_ranks(kernel):
    checks = """
assert len(losses) == 81 and losses[-10:].mean() < 0.7 * losses[0]
assert ranks.pull("fs.world_size()") == 2
assert ranks.pull("state.ema")["label.weight"].any()
"""
    _, pictures = execute("diffusion", kernel, checks, STEPS=40)
    assert pictures == 3


@pytest.mark.timeout(600)  # The first run downloads the model.
def test_lora_lowers_the_perplexity(kernel):
    printed, pictures = execute("lora", kernel, STEPS=3, BATCH_SIZE=4, HELD_OUT=8, NEW_TOKENS=4)
    before, after = map(float, re.findall(r"perplexity: ([\d.]+)", printed))
    assert after < before < 500
    assert pictures == 1
