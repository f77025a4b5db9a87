"""The notebooks, run from top to bottom in a real kernel, with less training."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.kernel import ROOT, kernel_environment

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def execute(name, folder, checks="", **parameters):
    """What the notebook printed, and how many pictures it drew. `checks` runs as a last cell."""
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    for key, value in parameters.items():
        assert f"{key} = " in cell.source
        cell.source += f"\n{key} = {value!r}"
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    NotebookClient(notebook, timeout=280).execute(cwd=folder, env=kernel_environment(folder))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    return printed, sum("image/png" in output.get("data", ()) for output in outputs)


def test_the_notebooks_are_valid_and_stored_without_outputs():
    assert [path.stem for path in NOTEBOOKS] == ["diffusion", "lora", "tour"]
    for path in NOTEBOOKS:
        notebook = nbformat.read(path, as_version=4)
        nbformat.validate(notebook)
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells
        )


def test_the_tour_finds_the_wrong_labels(tmp_path):
    printed, pictures = execute("tour", tmp_path, STEPS=150)
    assert int(re.search(r"(\d+) of the 20 largest", printed)[1]) >= 14
    assert pictures == 2


def test_diffusion_learns_on_live_ranks(tmp_path):
    checks = """
assert len(losses) == 81 and losses[-10:].mean() < 0.7 * losses[0]
assert ranks.pull("fs.world_size()") == 2
assert ranks.pull("state.ema")["label.weight"].any()
"""
    _, pictures = execute("diffusion", tmp_path, checks, STEPS=40)
    assert pictures == 3


@pytest.mark.timeout(600)  # The first run downloads the model.
def test_lora_lowers_the_perplexity(tmp_path):
    printed, pictures = execute("lora", tmp_path, STEPS=3, BATCH_SIZE=4, HELD_OUT=8, NEW_TOKENS=4)
    before, after = map(float, re.findall(r"perplexity: ([\d.]+)", printed))
    assert after < before < 500
    assert pictures == 1
