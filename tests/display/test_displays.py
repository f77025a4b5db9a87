"""What states, metrics and plans show."""

import math
import re
from html.parser import HTMLParser

import optree
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from torch import nn

import funcshard as fs
from funcshard.display.outline import MOST_ROWS
from funcshard.distributed.world import connect
from tests.support.device import DEVICE
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS


class Page(HTMLParser):
    """The HTML display, as a browser would read it."""

    def __init__(self, subject):
        super().__init__()
        self.tags, self.rows, self.text, self._in_cell = set(), [], "", False
        self.feed(subject._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data.strip()

    def row(self, label, heading):
        """The cells that are not empty, by column, in the table whose first column is `heading`."""
        start = next(i for i, row in enumerate(self.rows) if row[0] == heading)
        row = next(row for row in self.rows[start:] if row[0] == label)
        return {key: cell for key, cell in zip(self.rows[start][1:], row[1:], strict=True) if cell}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 8, bias=False).bfloat16()
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))
        self.head, self.spare = nn.Linear(8, 3), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(nn.Sequential(*self.blocks)(self.stem(x.bfloat16()).float()))


def test_the_tree_shows_roles_and_dtypes_and_folds_blocks():
    state = fs.init(Net(), trainable=["blocks.[1-4].*", "head.*", "spare.*"])
    assert Page(state).row("spare", "module") == {"trainable": "18", "dtype": "fp32"}
    state, _ = fs.train_step(mse)(state, regression())
    assert str(state).splitlines()[:10] == [
        f"State: step 1, 1 rank on {torch.empty(0, device=DEVICE).device}, shard='grads'",
        "",
        "module         trainable  unused  frozen      dtype",
        "Net                  315      18     120  bf16 fp32",
        "  stem.weight                         48       bf16",
        "  blocks             288              72       fp32",
        "    0                                 72       fp32",
        "    {1..4}           288                       fp32",
        "  head                27                       fp32",
        "  spare                       18               fp32",
    ]
    assert Page(state).row("spare", "module") == {"unused": "18", "dtype": "fp32"}

    use_spare = fs.train_step(
        lambda model, x: mse(model, x) + model.spare(torch.ones(8, device=DEVICE)).sum()
    )
    assert "unused" not in str(use_spare(state, regression())[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", LEVELS)
def test_one_rank_alone_shows_its_memory_without_communicating(shard):
    model = nn.Linear(256, 256, bias=False)  # 256 KiB.
    state = fs.init(model, shard=shard, ema=fs.EMA(0.9))
    calls = connect()._calls
    if fs.rank() == 1:
        memory = Page(state).row("per rank", "memory")
        assert memory["weights"] == ("128 KiB" if shard == "params" else "256 KiB")
        assert memory["gradients"] == ("256 KiB" if shard == "optimizer" else "128 KiB")
        assert (memory["moments"], memory["ema"]) == ("256 KiB", "128 KiB")
        assert "rebuilt" in str(state.replace(step=3))
    assert connect()._calls == calls


def test_donated_and_rebuilt_states_can_be_shown():
    first = fs.init(mlp())
    rebuilt = first.replace(step=7)
    shapes = optree.tree_map(lambda leaf: leaf.shape, first)
    second, _ = fs.train_step(mse)(first, regression())
    fs.set_trainable(second, "0.*")
    for donated in (first, second):
        for shown in (str(donated), Page(donated).text):
            assert "state.latest()" in shown and "step 1" in shown
    assert "step 7" in str(rebuilt)
    assert Page(shapes).row("Sequential", "module")["trainable"] == "171"


@pytest.mark.parametrize("width", [lambda i: 1, lambda i: 1 + i % 2, lambda i: 1 + i % 97])
def test_five_thousand_leaves_fit_on_a_screen_and_the_odd_one_out_shows(width):
    model = nn.ModuleDict({f"layer_{i}": nn.Linear(1, width(i)) for i in range(2500)})
    state = fs.init(model, fs.optim.sgd(0.1), trainable="layer_1234.bias")
    page = Page(state)
    assert len(page.rows) <= MOST_ROWS + 3 and len(str(state)) < 2000
    assert page.row("bias", "module")["trainable"] == str(width(1234))
    assert page.row("layer_1234", "module")["frozen"] == str(width(1234))


def test_metrics_stay_short():
    metrics = fs.Metrics(
        lr=0.1, unused=tuple(map(str, range(5000))), aux={str(i): 1.0 for i in range(5000)}
    )
    assert len(str(metrics)) < 1000 and len(Page(metrics).rows) < 30
    assert "4997 more" in str(metrics)


@pytest.mark.parametrize("name", ["<img src=x onerror=f()>&amp;", "a\x1b[2J\r\n\u202eb", "x" * 999])
def test_names_stay_text(name):
    model = nn.ModuleDict({name: nn.Linear(6, 3), "used": nn.Linear(6, 3)})
    step = fs.train_step(lambda model, x: (model["used"](x).sum(), {name: 1.0}))
    for subject in step(fs.init(model), torch.ones(2, 6)):
        page = Page(subject)
        assert page.tags <= {"div", "b", "span", "table", "thead", "tbody", "tr", "th", "td"}
        for shown in (str(subject), page.text):
            assert name[:20].encode("unicode_escape").decode()[:20] in shown
            assert all(line.isprintable() for line in shown.split("\n"))
        assert max(map(len, str(subject).split("\n"))) < 120


def test_a_plan_shows_each_level():
    with torch.device("meta"):
        model = nn.Linear(1 << 16, 1 << 16, bias=False)  # 4 Gi elements.
    plan = fs.plan(model, world_size=8, precision="bf16", offload=True)
    rows = {level: Page(plan).row(level, "shard") for level in LEVELS}
    assert [row["weights"] for row in rows.values()] == ["8 GiB", "8 GiB", "1 GiB"]
    assert (rows["grads"]["moments"], rows["grads"]["on host"]) == ("4 GiB", "8 GiB")
    assert re.search(r"8 ranks, 4.29B trainable.*\nparams +1 GiB", str(plan), re.DOTALL)


def test_ipython_takes_both_forms():
    state, metrics = fs.train_step(mse)(fs.init(mlp()), regression())
    for subject in (state, metrics, fs.plan(mlp(), world_size=2)):
        forms, _ = DisplayFormatter().format(subject)
        assert forms == {"text/plain": str(subject), "text/html": subject._repr_html_()}


def test_metrics_become_a_flat_dict_of_what_was_computed():
    def loss_fn(model, batch):
        return mse(model, batch), {"top": (torch.tensor(0.25), 0.5), "by": {"cat": 1}}

    state, batch = fs.init(mlp(), fs.optim.sgd(0.5)), regression()
    loss = pytest.approx(mse(mlp(), batch).item())
    aux = {"aux/top/0": 0.25, "aux/top/1": 0.5, "aux/by/cat": 1.0}
    expected = {"loss": loss, "weight": 8.0, **aux}
    found = fs.eval_step(loss_fn)(state, batch).as_dict(prefix="val/")
    assert found == {f"val/{name}": value for name, value in expected.items()}

    state, metrics = fs.train_step(loss_fn)(state, batch)
    update = {"grad_norm": metrics.grad_norm, "lr": 0.5, "loss_scale": 1, "skipped": 0, "unused": 0}
    assert metrics.as_dict() == expected | update
    assert {type(value) for value in metrics.as_dict().values()} == {float}

    state, metrics = fs.apply_gradients(state, {"0.bias": torch.ones(10)})
    assert metrics.as_dict().keys() == update.keys() and metrics.as_dict()["unused"] == 5

    _, metrics = fs.train_step(lambda model, x: mse(model, x) * math.nan)(state, batch)
    assert math.isnan(metrics.as_dict()["loss"]) and metrics.as_dict()["skipped"] == 1
