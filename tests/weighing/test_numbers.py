"""The origin of a number is read from bytecode, which differs between versions of Python."""

import types

import pytest

from funcshard.runtime.interrupts import interruptible
from funcshard.weighing.numbers import running_origin

BETA, CONFIG = 0.5, types.SimpleNamespace(scale={"kl": 2})


class Total:
    shape = 2, 3

    def __len__(self):
        return 2

    def sum(self):
        return self

    # Its frame must pass for torch's.
    div = eval("lambda self, number: origin()", {"__name__": "torch", "origin": running_origin})
    __mul__ = __rmul__ = __truediv__ = div


def local(model, x):
    beta = min(1.0, BETA * 2)
    total = x.sum()
    return total * beta


def local_size(model, x):
    n = x.shape[0]
    total = x.sum()
    return total / n


def unpacked(model, x):
    n, _ = x.shape
    return x.sum() / n


def counted(model, x):
    n = 0
    for _ in range(2):
        n += 1
    return x.sum() / n


def closed_over(model, x):
    n = len(x)
    return next(each.sum() / n for each in [x])


def chosen(model, x):
    return x.sum() / (x.shape[1] if model is None else 2)


def scaled(total, beta):
    return beta * total.sum()


@pytest.mark.parametrize(
    ("loss_fn", "origin"),
    [
        (lambda m, x: x.sum() / 2, "constant"),
        (lambda m, x: x.sum().div(2), "constant"),
        (lambda m, x: -BETA * x.sum(), "constant"),
        (lambda m, x: x.sum() * CONFIG.scale["kl"], "constant"),
        (lambda m, x, beta=0.1: beta * x.sum(), "constant"),
        (local, "constant"),
        (lambda m, x: scaled(x, 0.1), "parameter"),
        (lambda m, x: x.sum() / len(x), "rows"),
        (local_size, "rows"),
        (closed_over, "rows"),
        (lambda m, x: x.sum() / x.shape[1], "unknown"),
        (lambda m, x: 1 / (2 * len(x)) * x.sum(), "unknown"),
        (unpacked, "unknown"),
        (counted, "unknown"),
        (chosen, "unknown"),
    ],
)
def test_origins(loss_fn, origin):
    assert interruptible(loss_fn, None, Total()) == origin
