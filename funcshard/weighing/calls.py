"""torch's functions, by what they do to the examples of a batch."""

from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from funcshard.weighing.forms import Form


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


MAKE_ZEROS = _words("zeros zeros_like new_zeros")
MAKE = _words(
    "tensor as_tensor scalar_tensor full ones empty eye arange linspace rand randn randint "
    "randperm ones_like full_like empty_like new_tensor new_ones new_full new_empty"
)
LAYERS = _words("linear embedding embedding_bag conv1d conv2d conv3d")
KEEP_SCALE = _words(
    "view reshape flatten squeeze unsqueeze expand expand_as view_as transpose permute contiguous "
    "clone detach to type type_as float double half bfloat16 neg masked_fill where getitem"
)
MOVE = _words("t T transpose swapaxes permute movedim squeeze")
KEEP_FORM = KEEP_SCALE - MOVE - {"where", "getitem"}
LIKE_FIRST = _words(
    "to type_as view_as expand_as index_add index_copy index_put scatter scatter_add "
    "scatter_reduce masked_scatter"
)
PICK = _words("nonzero argwhere masked_select unique repeat_interleave")
CONTRACT = _words("dot vdot inner einsum tensordot trace matmul count_nonzero")
NORMS = _words("norm linalg_norm linalg_vector_norm dist")
STATISTICS = _words(
    "max min amax amin std var std_mean var_mean logsumexp prod median nanmedian quantile"
)
L2 = None, "fro", 2
LINEAR = KEEP_SCALE | MOVE | _words("data cpu cuda long int copy nan_to_num grad requires_grad")
BOUNDS = _words("clamp clamp_min clip max maximum")
"""They keep a count from being 0."""


class Call(NamedTuple):
    name: str
    args: tuple
    kwargs: dict[str, Any]
    result: Tensor
    forms: list[Form]
    """Of the arguments that have one."""

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@cache
def name_of(function: Any) -> str:
    """Without what tells an operator or an in-place method from the function."""
    name = getattr(function, "__name__", "")
    name = (function.__self__.__name__ if name == "__get__" else name).strip("_")  # A property.
    return {"iadd": "add", "isub": "sub", "imul": "mul", "idiv": "div"}.get(name, name)
