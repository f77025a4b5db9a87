"""The notebooks, in a real kernel: run from top to bottom, and then stopped, edited and rerun."""

import re

import nbformat
import pytest

from tests.support.kernel import ROOT, Kernel

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

LOSES_A_STEP = """
import time

real_step, last = step, state.latest().step + 2

def step(*args):
    state, metrics = real_step(*args)
    if state.step == last:
        print("under way", flush=True)
        time.sleep(600)
    return state, metrics
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """The notebooks share it, since their imports take longer than their training."""
    kernel = Kernel(tmp_path_factory.mktemp("notebooks"), timeout=280)
    yield kernel
    kernel.close()


class Notebook:
    """A notebook that has run from top to bottom, with other `parameters`."""

    def __init__(self, name, kernel, **parameters):
        notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
        (cell,) = [c for c in notebook.cells if "parameters" in c.metadata.get("tags", ())]
        for key, value in parameters.items():
            assert f"{key} = " in cell.source
            cell.source += f"\n{key} = {value!r}"
        self.kernel = kernel
        self.sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
        cells = [kernel.run(source) for source in ["%reset -f", *self.sources]]
        self.printed = "".join(cell.printed for cell in cells)
        self.pictures = sum("image/png" in display for cell in cells for display in cell.displays)

    def cell(self, text):
        """The first cell that holds `text`."""
        return next(source for source in self.sources if text in source)

    def rerun(self, *texts):
        for text in texts:
            self.kernel.run(self.cell(text))

    def stop(self, text, magic=""):
        """Stop a training cell when its second step has ended, so that its result is lost."""
        self.kernel.run(magic + LOSES_A_STEP)
        assert "KeyboardInterrupt" in self.kernel.attempt(self.cell(text), ["under way"]).error
        self.kernel.run(f"{magic}\nstep = real_step")

    def assert_ask_for_init(self, *texts):
        for text in texts:
            assert re.search(r"Error: .*fs\.init", self.kernel.attempt(self.cell(text)).error)


def test_the_notebooks_are_valid_and_stored_without_outputs():
    assert [path.stem for path in NOTEBOOKS] == ["diffusion", "lora", "tour"]
    for path in NOTEBOOKS:
        notebook = nbformat.read(path, as_version=4)
        nbformat.validate(notebook)
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells
        )


def test_the_tour_finds_the_wrong_labels_and_recovers(kernel):
    tour = Notebook("tour", kernel, STEPS=150)
    assert int(re.search(r"(\d+) of the 20 largest", tour.printed)[1]) >= 14
    assert tour.pictures == 2

    train, look, first_step = "fs.BatchSampler", "suspects", "def loss_fn"
    for after in (look, first_step):
        tour.stop(train)
        tour.rerun(after)
    kernel.run("STEPS = 20")
    tour.rerun(train)
    assert kernel.value("state.step") == 151 + 2 + 2 + 1 + 20
    assert kernel.value("list(accuracy['ema'])") == list(range(10, 180, 10))

    kernel.run(tour.cell("class Classifier").replace("nn.ReLU", "nn.Tanh"))
    tour.assert_ask_for_init(train, look, first_step)
    tour.rerun("fs.init", train, look)
    assert kernel.value("list(accuracy['ema'])") == [10, 20]
    kernel.run("""
        with fs.bind(state, weights="ema") as trained:
            torch.testing.assert_close(apply(average, frozen, buffers, images)[0], trained(images))
    """)


def test_diffusion_learns_on_live_ranks_and_recovers(kernel):
    diffusion = Notebook("diffusion", kernel, STEPS=40)
    assert diffusion.pictures == 4
    kernel.run("""
        assert len(losses) == 81 and losses[-10:].mean() < 0.7 * losses[0]
        assert ranks.pull("fs.world_size()") == 2
        assert ranks.pull("state.ema")["label.weight"].any()
        assert abs(posthoc[0.1] / measured[0.1] - 1) < 1e-4 < abs(posthoc[0.2] / measured[0.1] - 1)
    """)

    train, look, unfreeze, plot = "%px state = fit", "def show_samples", "set_trainable", "axvline"
    kernel.run(diffusion.cell("class Denoiser").replace("nn.SiLU", "nn.Tanh"))
    diffusion.assert_ask_for_init(train, look, unfreeze)

    diffusion.rerun("fs.init", "def fit")
    diffusion.stop(train, "%%px")
    diffusion.rerun(look)
    kernel.run("STEPS = 3")
    diffusion.rerun(train, unfreeze, 'batch["label"]', train)
    kernel.run("from unittest import mock; marker = mock.patch.object(plt, 'axvline').start()")
    diffusion.rerun(plot)
    kernel.run("mock.patch.stopall()")
    assert kernel.value("steps") == [1, *range(3, 10)]
    assert kernel.value("marker.call_args.args") == (7,)


@pytest.mark.timeout(600)  # The first run downloads the model.
def test_lora_lowers_the_perplexity_and_recovers(kernel):
    lora = Notebook("lora", kernel, STEPS=3, BATCH_SIZE=4, HELD_OUT=8, NEW_TOKENS=4)
    before, after = map(float, re.findall(r"perplexity: ([\d.]+)", lora.printed))
    assert after < before < 500
    assert lora.pictures == 1

    train, look = "fs.BatchSampler", "plt.plot"
    kernel.run("BATCH_SIZE = 1; del held_out[1:]")
    lora.stop(train)
    lora.rerun(look)
    kernel.run("STEPS = 1")
    lora.rerun(train)
    assert kernel.value("list(losses)") == [1, 2, 3, 4, 6]

    lora.rerun("get_peft_model(")
    lora.assert_ask_for_init(train, look, "def report")
