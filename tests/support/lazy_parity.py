"""Calls a function with plain tensors, and again with each of them as a lazy weight."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from funcshard.module.lazy import Lazy, Source

_autocast = partial(torch.autocast, "cpu", torch.bfloat16)


@contextmanager
def _autocast_inference():
    with _autocast(), torch.inference_mode():
        yield


_CONTEXTS = {
    "backward": nullcontext,
    "inference": torch.inference_mode,
    "autocast": _autocast,
    "autocast inference": _autocast_inference,
    "double backward": nullcontext,
}
MODES = list(_CONTEXTS)


def as_lazy(values):
    """Like a gather, each fetch gives new memory."""
    return Lazy.of(Source("the weight", values.clone), values.to("meta"), values.device)


def compare(function, tensors, mode):
    """For each tensor: its position, a verdict, and the error behind that.

    The verdict is "same", "different", "refused" with the weight's name, or "failed" without it.
    There is none if plain PyTorch cannot make the call either.
    """
    try:
        expected = _outcome(function, tensors, mode, None)
    except Exception:
        return
    for position in range(len(tensors)):
        try:
            actual = _outcome(function, tensors, mode, position)
        except Exception as error:
            yield position, "refused" if "the weight" in str(error) else "failed", error
            continue
        try:
            _check(actual, expected, **{"rtol": 0.05, "atol": 0.05} if "autocast" in mode else {})
        except AssertionError as error:
            yield position, "different", error
        else:
            yield position, "same", None


def _outcome(function, tensors, mode, lazy_position):
    """The results, the arguments as the call left them, and the gradients of all arguments."""
    pairs = [_leaf(tensor, i == lazy_position) for i, tensor in enumerate(tensors)]
    leaves = [leaf for leaf, _ in pairs if leaf.requires_grad]
    torch.default_generator.manual_seed(0)
    with _CONTEXTS[mode]():
        results = tree_leaves(function(*(argument for _, argument in pairs)))
    outcome = {"result": results, "argument": [leaf for leaf, _ in pairs]}
    if "inference" not in mode:
        twice = mode == "double backward"
        outcome["gradient"] = _gradients(results, leaves, twice)
        if twice:
            outcome["second gradient"] = _gradients(outcome["gradient"], leaves, False)
    return {f"{kind} {i}": _plain(v) for kind in outcome for i, v in enumerate(outcome[kind])}


def _leaf(tensor, lazy):
    """A weight is contiguous, so any other argument becomes a view of one."""
    requires_grad, tensor = tensor.requires_grad, tensor.detach().resolve_conj().resolve_neg()
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    whole = tensor.is_contiguous() and size == tensor.numel()
    values = (tensor if whole else tensor.as_strided([size], [1], 0)).clone()
    leaf = as_lazy(values) if lazy else values
    leaf.requires_grad_(requires_grad)
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return leaf, leaf if whole else leaf.as_strided(*geometry)


def _gradients(results, leaves, create_graph):
    results = [r for r in results if isinstance(r, Tensor) and r.requires_grad]
    if not results:
        return []
    results = [r if r.layout == torch.strided else r.to_dense() for r in results]
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(r.shape, dtype=r.dtype, generator=generator) for r in results]
    return torch.autograd.grad(
        results, leaves, cotangents, create_graph=create_graph, allow_unused=True
    )


def _plain(value):
    """Read as a user would, through an operator."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach().clone() if value.layout == torch.strided else value.detach().to_dense()
    return torch.view_as_real(value) if value.dtype == torch.complex32 else value


def _check(actual, expected, rtol=1e-4, atol=1e-4):
    assert actual.keys() == expected.keys(), f"{list(actual)} for {list(expected)}"
    for key, wanted in expected.items():
        found = actual[key]
        if not isinstance(wanted, Tensor) or not isinstance(found, Tensor):
            assert repr(found) == repr(wanted), f"{key}: {found!r} for {wanted!r}"
        elif found.dtype != wanted.dtype or not torch.equal(found, wanted):
            close = {"rtol": rtol, "atol": atol, "equal_nan": True}
            assert_close(found, wanted, **close, msg=f"{key}: {{}}".format)
