"""The reference that tests compare with: plain single-process PyTorch on the whole batch."""

import copy

import torch

import funcshard as fs
from tests.support.device import assert_close

LEVELS = ["optimizer", "grads", "params"]


def adamw_pair(lr=0.01, **options):
    """A rule and its torch counterpart. A large `eps` keeps Adam from hiding a wrong factor."""
    options = {"lr": lr, "eps": 1e-3, "weight_decay": 0.1, **options}
    return fs.optim.adamw(**options), lambda params: torch.optim.AdamW(params, **options)


def sgd_pair(lr=0.05, **options):
    options = {"lr": lr, "momentum": 0.9, "weight_decay": 0.01, **options}
    return fs.optim.sgd(**options), lambda params: torch.optim.SGD(params, **options)


class Plain:
    """Trains a copy of `model`. Only the names in `trainable`, if given, require a gradient."""

    def __init__(self, model, make_optimizer, *, trainable=None, ema=None, copied=True):
        self.model = copy.deepcopy(model) if copied else model
        if trainable is not None:
            for name, param in self.model.named_parameters():
                param.requires_grad_(name in trainable)
        self.params = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = make_optimizer(list(self.params.values()))
        self.decay = ema
        self.ema = {name: p.detach().clone() for name, p in self.params.items()}
        self.updates = 0

    def step(self, loss, clip_norm=None):
        """Apply the gradient of `loss`, which was computed with `self.model`. Returns its norm."""
        self.optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.params.values(), clip_norm or float("inf"))
        self.optimizer.step()
        if self.decay is not None:
            decay = self.decay(self.updates) if callable(self.decay) else self.decay
            for name, param in self.params.items():
                self.ema[name] = decay * self.ema[name] + (1 - decay) * param.detach()
        self.updates += 1
        return norm.item()

    @property
    def unused(self):
        return tuple(name for name, param in self.params.items() if param.grad is None)

    def check(self, state, *, rtol=1e-4, atol=1e-5, frozen_atol=0, buffers=False):
        """Weights, moments and EMA are close, and frozen leaves are bit-identical."""
        close = {"rtol": rtol, "atol": atol}
        trainable, frozen, opt_state, ema = fs.gather(
            (state.trainable, state.frozen, state.opt_state, state.ema)
        )
        assert_close(trainable, self.params, **close)
        others = {n: p for n, p in self.model.named_parameters() if n not in self.params}
        assert_close(frozen, others, rtol=0, atol=frozen_atol)
        assert opt_state.keys() == self.params.keys()
        for name, param in self.params.items():
            expected = self.optimizer.state.get(param, {})
            assert expected.keys() <= opt_state[name].keys()
            if "step" in expected:
                assert opt_state[name]["step"] == expected["step"]
            for key in opt_state[name].keys() - {"step"}:
                found = opt_state[name][key]
                assert_close(found, expected.get(key, torch.zeros_like(found)), **close)
        if self.decay is not None:
            assert_close(ema, self.ema, **close)
        if buffers:
            assert_close(state.buffers, dict(self.model.named_buffers()), **close)
        with fs.bind(state) as bound:  # This rank's whole weights, and not just its shards.
            live = {name: p.clone() for name, p in bound.named_parameters() if name in trainable}
        assert_identical(live, {name: trainable[name].to(p) for name, p in live.items()})


def snapshot(state):
    """Every tensor of `state`, whole."""
    fields = ("trainable", "frozen", "buffers", "opt_state", "ema")
    return fs.gather({field: getattr(state, field) for field in fields})


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
