"""Layers that each carry one thing that trainers get wrong. All map `(x, route)` to a new `x`.

None couples examples, so any split of a batch must give what the whole batch gives.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from tests.support.device import ON_GPU

WIDTH = 4


class Dense(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x, route):
        return x + self.affine(x).tanh()

    def affine(self, x):
        return F.linear(x, self.weight, self.bias)


class Branch(Dense):
    """Only some examples take it, so a microbatch, a rank or a whole step may skip it."""

    def forward(self, x, route):
        rows = route.nonzero()[:, 0]
        return x.index_add(0, rows, self.affine(x[rows]).tanh()) if len(rows) else x


class Unused(Dense):
    def forward(self, x, route):
        return x


class Detached(Dense):
    def forward(self, x, route):
        with torch.no_grad():
            gate = self.affine(x).sigmoid()
        return x * gate + self.bias


class Checkpointed(Dense):
    def affine(self, x):
        return checkpoint(lambda x: Dense.affine(self, x).sin(), x, use_reentrant=False)


class Reentrant(Dense):
    def affine(self, x):
        if not x.requires_grad:  # torch would give the weights no gradient, and warn.
            return Dense.affine(self, x).sin()
        return checkpoint(lambda x: Dense.affine(self, x).sin(), x, use_reentrant=True)


class Views(Dense):
    def affine(self, x):
        pairs = torch.view_as_complex(self.weight.view(WIDTH, -1, 2)).conj()
        top, bottom = self.weight.t().chunk(2)
        mixed = torch.view_as_real(x.to(pairs.dtype) * 1j @ pairs).flatten(1)
        return mixed + x @ torch.cat([bottom, top]) * self.bias[-1]


class OldFunction(Dense):
    """`torch.func` refuses it, and only where the branch is taken."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad @ weight.t(), x.t() @ grad

    def forward(self, x, route):
        product = self.Product.apply if route.any() else torch.matmul
        return x + product(x, self.weight).tanh()


class Constants(Dense):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.rand(WIDTH))
        self.register_buffer("order", torch.randperm(WIDTH), persistent=False)
        mix = torch.eye(WIDTH).roll(1, 0)
        self.register_buffer("mix", mix if ON_GPU else mix.to_sparse())

    def affine(self, x):
        return super().affine(torch.mm(self.mix, x.t()).t())[:, self.order] * self.scale


class LateBuffer(Dense):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", None)
        self.filled = False

    def affine(self, x):
        if not self.filled or self.table is None:
            self.table, self.filled = torch.linspace(0, 1, WIDTH).to(x), True
        return super().affine(x) + self.table


class ExtraState(Dense):
    gain = 1.0

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, extra):
        self.gain = extra["gain"]

    def affine(self, x):
        return super().affine(x) * self.gain


class Scaled(nn.Parameter):
    def scaled(self):
        return self * self.scale


class Subclassed(Dense):
    def __init__(self):
        super().__init__()
        self.bias = Scaled(self.bias.data)
        self.bias.scale = 3.0

    def affine(self, x):
        return x @ self.weight + self.bias.scaled()


class Caching(Dense):
    """Keeps what it computes from its weights while in eval mode."""

    cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def affine(self, x):
        if not self.training and self.cache is None:
            self.cache = self.weight.tanh()
        return x @ (self.weight.tanh() if self.training else self.cache * 0.9)


class Merging(Dense):
    """Merges its bias into a frozen weight in eval mode, as loralib does with an adapter."""

    merged = False

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.randn(WIDTH, WIDTH) / 2, requires_grad=False)

    def train(self, mode=True):
        if mode == self.merged:
            self.base.data += (-1 if mode else 1) * self.bias.diag()
            self.merged = not mode
        return super().train(mode)

    def affine(self, x):
        return x @ self.base + (0 if self.merged else x * self.bias)


class Clamping(Dense):
    """A write that can be repeated, so the number of microbatches does not matter."""

    def affine(self, x):
        self.weight.data.clamp_(-0.3, 0.3)
        return super().affine(x)


class Parametrised(Dense):
    def __init__(self):
        super().__init__()
        parametrizations.weight_norm(self)
        parametrize.register_parametrization(self, "bias", nn.Tanh())


class Hooked(Dense):
    def __init__(self):
        super().__init__()
        self.register_forward_pre_hook(lambda module, args: (args[0] * module.bias.cos(), args[1]))
        self.register_forward_hook(lambda module, args, out: out + module.weight[0])


class Wrapped(Dense):
    def __init__(self):
        super().__init__()
        self.norm, self.rnn = nn.LayerNorm(WIDTH), nn.RNNCell(WIDTH, WIDTH)

    def affine(self, x):
        return self.rnn(self.norm(x), x)


LAYERS = {layer.__name__: layer for layer in (Dense, *Dense.__subclasses__())}


def mask(param):
    return (torch.arange(param.numel(), device=param.device) % 2).view(param.shape)


def mask_accumulated(param):
    param.grad.mul_(mask(param))


HOOKS = {
    "mask": lambda param: param.register_hook(lambda grad: grad * mask(grad)),
    "accumulated": lambda param: param.register_post_accumulate_grad_hook(mask_accumulated),
    "clamp": lambda param: param.register_hook(lambda grad: grad.clamp(-0.02, 0.02)),
    "decay": lambda param: param.register_hook(lambda grad: grad + 0.1 * param),
}
