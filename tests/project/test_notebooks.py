"""The notebooks, in a real kernel: run from top to bottom, and then stopped, edited and rerun."""

import re

import nbformat
import pytest

from tests.support.kernel import ROOT, Kernel

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

LOSES_A_STEP = """
import time

real_step, last = {step}, state.latest().step + 2

def {step}(*args):
    state, metrics = real_step(*args)
    if state.step == last:
        print("under way", flush=True)
        time.sleep(600)
    return state, metrics
"""

PROBE = "torch.nn.Parameter(torch.zeros(()))"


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

    def edit(self, text, replacement):
        """Edit the one cell that holds `text`, and run it."""
        (index,) = [i for i, source in enumerate(self.sources) if text in source]
        self.sources[index] = self.sources[index].replace(text, replacement)
        self.kernel.run(self.sources[index])

    def assert_trains_at(self, rate, text, probe, afresh=False):
        """Run the training cell that holds `text`, for one step.

        `probe` evaluates to a weight that an edit adds to the model, and another to the loss. It
        starts at 0, and with its steady gradient Adam moves it by about the rate.
        """
        before = 0 if afresh else self.kernel.value(f"{probe}.item()")
        self.rerun(text)
        assert before - self.kernel.value(f"{probe}.item()") == pytest.approx(rate, rel=0.5)

    def stop(self, text, magic="", step="step"):
        """Stop a training cell when its second step has ended, so that its result is lost."""
        self.kernel.run(magic + LOSES_A_STEP.format(step=step))
        assert "KeyboardInterrupt" in self.kernel.attempt(self.cell(text), ["under way"]).error
        self.kernel.run(f"{magic}\n{step} = real_step")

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

    train, look, first_step = "fs.BatchSampler", "suspects", "step(latest(state), train)"
    for after in (look, first_step):
        tour.stop(train)
        tour.rerun(after)
    kernel.run("STEPS = 20")
    tour.rerun(train)
    assert kernel.value("state.step") == 151 + 2 + 2 + 1 + 20
    assert kernel.value("list(accuracy['ema'])") == list(range(10, 180, 10))

    tour.edit("nn.ReLU()", "nn.BatchNorm1d(256), nn.Tanh(), nn.Dropout(0.1)")
    tour.assert_ask_for_init(train, look, first_step)
    for source in tour.sources[tour.sources.index(tour.cell("def take_apart")) :]:
        kernel.run(source)
    assert kernel.value("(list(accuracy['ema']), model.training)") == ([10, 20], True)
    kernel.run("""
        with fs.bind(state, weights="ema") as trained:
            expected = trained(images.to(trained.head.bias.device)).cpu()
        torch.testing.assert_close(apply(average, frozen, buffers, images)[0], expected)
    """)


def test_each_training_cell_of_the_tour_trains_an_edit(kernel):
    tour, probe = Notebook("tour", kernel, STEPS=1), "state.trainable['head.probe']"
    cells = "step(latest(state), train)", "fs.BatchSampler"
    tour.edit("model = Classifier()", f"model = Classifier()\nmodel.head.probe = {PROBE}")
    tour.rerun("state = fs.init")
    for cell in cells:
        tour.assert_trains_at(0, cell, probe)
    tour.edit('batch["label"]), {', 'batch["label"]) + 100 * model.head.probe, {')
    for cell in cells:
        tour.assert_trains_at(0.02, cell, probe)
    tour.edit("LR = 0.02", "LR = 1e-4")
    for cell in cells:
        tour.assert_trains_at(1e-4, cell, probe)
    tour.rerun("suspects")


def test_diffusion_learns_on_live_ranks_and_recovers(kernel):
    diffusion = Notebook("diffusion", kernel, STEPS=40)
    assert diffusion.pictures == 4
    kernel.run("""
        assert len(losses) == 81 and losses[-10:].mean() < 0.7 * losses[0]
        assert ranks.pull("fs.world_size()") == 2
        assert ranks.pull("state.ema")["label.weight"].any()
        assert abs(posthoc[0.1] / measured[0.1] - 1) < 1e-4 < abs(posthoc[0.2] / measured[0.1] - 1)
    """)

    first, second = ", unlabelled_step, STEPS", ", labelled_step, STEPS"
    look, unfreeze, plot = "def show_samples", "set_trainable", "axvline"
    diffusion.edit("nn.SiLU", "nn.Tanh")
    diffusion.assert_ask_for_init(first, second, look, unfreeze, "fs.posthoc_ema")

    diffusion.rerun("state = fs.init")
    diffusion.stop(first, "%%px", "unlabelled_step")
    diffusion.rerun(look)
    kernel.run("STEPS = 3")
    diffusion.rerun(first, unfreeze, second)

    # No cell that defines something undoes stage two, and the plot leaves out a loss that was NaN.
    diffusion.edit("return F.mse_loss", "return math.nan * F.mse_loss")
    diffusion.rerun(second)
    diffusion.edit("math.nan * ", "")
    diffusion.edit("steps=10", "steps=2")
    diffusion.rerun("def unlabelled_step", "def fit(", "load_digits", second)
    kernel.run("from unittest import mock; marker = mock.patch.object(plt, 'axvline').start()")
    diffusion.rerun(plot)
    kernel.run("mock.patch.stopall()")
    assert kernel.value("steps.tolist()") == [1, *range(3, 10), 13, 14, 15]
    assert kernel.value("(marker.call_args.args, labelled_steps[-3:])") == ((7,), [13, 14, 15])


def test_each_training_cell_of_diffusion_trains_an_edit(kernel):
    diffusion = Notebook("diffusion", kernel, STEPS=1)

    def assert_all_train_at(rate):
        for cell in (", unlabelled_step, STEPS", "set_trainable", ", labelled_step, STEPS"):
            diffusion.assert_trains_at(rate, cell, "ranks.pull('state.trainable')['probe']")
        tracked = "ranks.pull('tracked.trainable')['probe']"
        diffusion.assert_trains_at(rate, "%px tracked", tracked, afresh=True)
        saved = kernel.value("fs.posthoc_ema(snapshots.name, 0.1)['probe'].item()")
        assert saved == pytest.approx(-rate, rel=1e-3)

    diffusion.edit("self.head = ", f"self.probe = {PROBE}\n        self.head = ")
    diffusion.rerun("state = fs.init")
    assert_all_train_at(0)
    diffusion.edit("return F.mse_loss", "return 100 * model.probe + F.mse_loss")
    assert_all_train_at(2e-3)
    diffusion.edit("LR = 2e-3", "LR = 1e-4")
    assert_all_train_at(1e-4)


@pytest.mark.timeout(600)  # The first run downloads the model.
def test_lora_lowers_the_perplexity_recovers_and_trains_an_edit(kernel):
    lora = Notebook("lora", kernel, STEPS=3, BATCH_SIZE=4, HELD_OUT=8, NEW_TOKENS=4)
    before, after = map(float, re.findall(r"perplexity: ([\d.]+)", lora.printed))
    assert after < before < 500
    assert lora.pictures == 1

    train, look, probe = "fs.BatchSampler", "plt.plot", "state.trainable['probe']"
    kernel.run("BATCH_SIZE = 1; del held_out[1:]")
    lora.stop(train)
    lora.rerun(look)
    kernel.run("STEPS = 1")
    lora.rerun(train)
    assert kernel.value("list(losses)") == [1, 2, 3, 4, 6]

    lora.edit(".train()", f".train()\nmodel.probe = {PROBE}")
    lora.assert_ask_for_init(train, look, "def report")
    lora.rerun("state = fs.init")
    lora.edit(").loss\n", ").loss + 100 * model.probe\n")
    lora.assert_trains_at(2e-3, train, probe)
    kernel.run("LR = 1e-4")
    lora.assert_trains_at(1e-4, train, probe)
