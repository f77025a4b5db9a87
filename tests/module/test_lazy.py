"""A lazy weight gives the values and gradients that a plain tensor gives."""

import copy
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F

import funcshard as fs
from funcshard.module import lazy
from tests.support.lazy_parity import MODES, as_lazy, compare
from tests.support.models import mlp, mse, regression


def check(function, *shapes):
    """Returns how many comparisons plain PyTorch allowed."""
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    found = [(mode, *each) for mode in MODES for each in compare(function, tensors, mode)]
    lazy.addressed.clear()
    assert [each for each in found if each[2] != "same"] == []
    return len(found)


@pytest.mark.slow
def test_a_draw_of_torchs_operator_samples():
    command = [
        sys.executable,
        "-m",
        "tests.support.operators",
        "--operators",
        "50",
        "--samples",
        "1",
    ]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr


VIEWS = {
    "as complex": torch.view_as_complex,
    "as real": torch.view_as_real,
    "complex dtype": lambda w: w.view(torch.complex64),
    "bits": lambda w: w.view(torch.int32),
    "conj": torch.conj,
    "adjoint": lambda w: w.mH,
    "imag": torch.imag,
    "real": torch.real,
    "negated imag": lambda w: w.conj().imag,
    "resolved": lambda w: w.resolve_conj().resolve_neg(),
    "transposed": lambda w: w.transpose(0, -1),
    "sliced": lambda w: w[1::2],
    "selected": lambda w: w[-1],
    "chunk": lambda w: w.chunk(2)[-1],
    "unbound": lambda w: w.unbind(-1)[1],
    "diagonal": torch.diagonal,
    "unfolded": lambda w: w.unfold(0, 2, 1),
    "expanded": lambda w: w.expand(2, *w.shape),
    "strided": lambda w: w.as_strided((2, 2), (2, 1)),
    "strided from the start": lambda w: w.as_strided((3, 2), (4, 1), 2),
    "reshaped": lambda w: w.reshape(-1, 2),
    "contiguous": lambda w: w.contiguous(),
    "detached": torch.detach,
    "data": lambda w: w.data,
    "cast": lambda w: w.to(torch.complex128 if w.is_complex() else torch.float64),
    "copied": lambda w: w.to(w.dtype, copy=True),
}
CONSUMERS = [
    lambda w, a: w * (a * (1 + 2j)),
    lambda w, a: (w.reshape(1, -1) @ (a * w).reshape(-1, 1).to(w.dtype), w.tolist()),
    lambda w, a: torch.stack([w, w * a]).sin(),
    lambda w, a: (w * a).clone().copy_(w),
]


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_views(seed):
    draw = random.Random(seed)
    for _ in range(15):
        names, probe = ["as complex"] * draw.randrange(2), torch.zeros(4, 4, 2)
        probe = VIEWS[names[0]](probe) if names else probe
        while len(names) < 4:
            try:
                probe = VIEWS[name := draw.choice(list(VIEWS))](probe)
            except (RuntimeError, IndexError, TypeError):
                continue
            names.append(name)
        consume = draw.choice(CONSUMERS)

        def chain(w, a, names=names, consume=consume):
            for name in names:
                w = VIEWS[name](w)
            return consume(w, a), w.is_conj(), w.is_neg(), w.stride(), w.storage_offset()

        print(names)
        assert check(chain, (4, 4, 2), ())


def tangent(w, a):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(w, a).sin() * w).tangent


def jagged(w, a):
    return F.linear(torch.nested.nested_tensor_from_jagged(w, torch.tensor([0, 1, 4])), a).values()


USES = {
    "a kernel that conjugates": lambda w, a: torch.view_as_complex(w.view(4, 2, 2)).pinverse(),
    "a real kernel that does": lambda w, a: torch.fft.hfft2(w),
    "autocast inside an operator": lambda w, a: torch.linalg.matrix_power(w, 2),
    "forward mode": tangent,
    "nested": jagged,
    "vmap": lambda w, a: torch.vmap(lambda row: F.linear(row, w))(a),
    "formatted": lambda w, a: f"{w[0, 0]:.3f} {w[0, 1]}",
    "listed": lambda w, a: [torch.tensor([*w.data[0]], dtype=t) for t in (None, torch.complex64)],
    "listed integers": lambda w, a: [
        torch.tensor([*w.data.to(t)[0]]) for t in (torch.int32, torch.bool)
    ],
    "dlpack": lambda w, a: (torch.from_dlpack(w.detach()), np.from_dlpack(w.detach()).tolist()),
    "copied": lambda w, a: [
        c.requires_grad for c in (copy.deepcopy(w), pickle.loads(pickle.dumps(w)))
    ],
    "addresses": lambda w, a: (w[1].data_ptr() - w.data_ptr(), w.data_ptr() == a.data_ptr()),
    "ties": lambda w, a: [w.is_set_to(other) for other in (w.detach(), w.t(), a)],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_uses_that_go_round_the_usual_dispatch(use):
    assert check(use, (4, 4), (4, 4))


def test_another_tensor_cannot_take_a_lazy_weight_as_its_data():
    tensor, weight = torch.zeros(2), as_lazy(torch.ones(2))
    with pytest.raises(ValueError, match=r"the weight to another tensor's `\.data`.*clone"):
        tensor.data = weight.data
    tensor.data = weight.clone()
    assert tensor.tolist() == [1, 1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("take", [lambda w: w, lambda w: w[0], lambda w: w.double()])
def test_cpp_code_gets_an_error_and_never_a_null_pointer(take):
    """torch's own `data_ptr` asks as an extension does."""

    def loss(model, batch, prepare):
        assert torch._C.TensorBase.data_ptr(prepare(take(model[0].weight)))
        return mse(model, batch)

    state, step = fs.init(model := mlp(), shard="params"), fs.train_step(loss)
    with pytest.raises(RuntimeError, match=r"no address|Cannot access data pointer"):
        torch._C.TensorBase.data_ptr(model[0].weight)
    with pytest.raises(RuntimeError, match=r"no address to give to C\+\+ code.*clone"):
        step(state, regression(), lambda weight: weight)
    step(state, regression(), torch.clone)
