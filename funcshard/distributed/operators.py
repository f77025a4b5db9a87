"""torch's operators on sharded tensors, with the results that they have on one rank.

Views and element-wise operators run on this rank's rows. Reductions to one number exchange a number
for each rank. Any other operator gathers its operands and runs in full on every rank, and then each
rank keeps its rows of what was written. `View`s stand for the sharded tensors here.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import optree
import torch
from torch import Tensor

from funcshard.distributed.views import Base, View
from funcshard.module.wrappers import written_arguments

aten = torch.ops.aten

# These are element-wise, but torch does not tag them so.
_UNTAGGED = {"copy", "fill", "zero", "_to_copy", "masked_fill", "floor_divide", "rsub"}
_UNTAGGED |= {"empty_like", "zeros_like", "ones_like", "full_like"}
_REDUCTIONS = {each.default for each in (aten.sum, aten.max, aten.min, aten.any, aten.all)}


def run(op: Any, args: tuple, kwargs: dict) -> Any:
    """A result is a `View` unless it is computed from a plain tensor too."""
    first, name = args[0] if args else None, op.overloadpacket.__name__
    if name.startswith("_foreach_"):
        return _one_by_one(op, args, kwargs)
    if op.namespace == "c10d" and any(view.base.is_split for view in _views(args)):
        raise ValueError(
            f"torch.distributed cannot run {name} on a sharded tensor, which is one tensor over "
            "all ranks already. Use fs.gather, or `.to_local()` for this rank's rows."
        )
    if op.is_view and isinstance(first, View):
        return first.then(lambda tensor: op(tensor, *args[1:], **kwargs))
    if op is aten.is_same_size.default:
        return _shape(first) == _shape(args[1])
    if isinstance(first, View) and _is_reduction(op, first, args, kwargs):
        return _reduce(op, first, args, kwargs)
    return _Call(op, args, kwargs).run()


class _Call:
    """One call of an operator that is neither a view nor a reduction to one number."""

    def __init__(self, op: Any, args: tuple, kwargs: dict) -> None:
        self._op, self._name, self._arguments = op, op.overloadpacket.__name__, (args, kwargs)
        self._operands = _tensors(self._arguments)
        self._views = _views(self._operands)
        self._written = written_arguments(op, args, kwargs)

    def run(self) -> Any:
        shape = self._split_shape() if _is_elementwise(self._op) else None
        return self._in_full() if shape is None else self._by_rows(shape)

    @property
    def _gives_plain(self) -> bool:
        """A plain operand may differ between ranks, as a batch does, and then so does the result.
        Outside a loss function, a number that is held in a tensor is taken to be the same."""
        in_call = self._views[0].base.group.in_call
        plain = (each for each in self._operands if isinstance(each, Tensor))
        return any(in_call or each.numel() != 1 or each.requires_grad for each in plain)

    def _split_shape(self) -> torch.Size | None:
        """The shape of an element-wise result, if each rank has what its own rows need."""
        split = [view for view in self._views if view.is_split]
        if not split or any(view.needs_others for view in self._views):
            return None
        shape = torch.broadcast_shapes(*map(_shape, self._operands))
        ranks = split[0].base.group.ranks
        if any(view.base.group.ranks != ranks or not _has_rows(view, shape) for view in split):
            return None
        if not self._written:
            return None if self._gives_plain else shape
        fits = (isinstance(w, View) and w.is_split and _shape(w) == shape for w in self._written)
        return shape if all(fits) else None

    def _by_rows(self, shape: torch.Size) -> Any:
        base = next(view.base for view in self._views if view.is_split)

        def rows(operand: View | Tensor) -> Tensor:
            if isinstance(operand, View) and operand.is_split:
                return operand.local()
            full = operand.local() if isinstance(operand, View) else operand
            return full[base.group.rows(shape[0])] if _has_rows(full, shape) else full

        return self._finish(*self._apply(rows), lambda local: base.derive(local, shape))

    def _in_full(self) -> Any:
        """Gather the operands, and run the operator on every rank."""
        first, is_random = self._views[0], torch.Tag.nondeterministic_seeded in self._op.tags
        base, group, is_new = first.base, first.base.group, self._name.startswith("new_")
        fills = len(self._operands) == 1 and (self._written or self._name.endswith("_like"))
        # Every rank draws the full tensor, so that equal seeds give what one rank would draw.
        draws_alone = is_random and fills and first.is_split and group.replicas is None
        fulls: dict[Base, Tensor] = {}

        def full(operand: View | Tensor) -> Tensor:
            if isinstance(operand, Tensor):
                return operand
            if is_new:  # It gives only the dtype and the device.
                return base.local.new_empty(0, dtype=first.like.dtype)
            if operand.base not in fulls:
                blank = base.local.new_empty(base.shape) if draws_alone else None
                fulls[operand.base] = operand.base.gather(self._name) if blank is None else blank
            return operand.chain.replay(fulls[operand.base])

        result, inner = self._apply(full)
        written = {view: inner[id(view)] for view in _views(self._written)}
        if resized := [view for view, values in written.items() if values.shape != _shape(view)]:
            raise ValueError(f"{self._name} cannot resize the sharded {resized[0].base.name}.")
        plain = self._gives_plain
        if is_random and not draws_alone and (written or not plain):
            with base.together(self._name):  # The ranks' seeds may differ.
                for tensor in written.values() or _tensors(result):
                    tensor.copy_(group.broadcast([tensor], 0).view(tensor.shape))
        for view, values in written.items():
            _keep_own_rows(view, values, fulls[view.base])

        def wrap(tensor: Tensor) -> View | Tensor:
            if plain or tensor.layout != torch.strided:
                return tensor
            if (is_new or is_random) and first.is_split and tensor.shape == _shape(first):
                return base.derive(tensor[group.rows(len(tensor))].clone(), tensor.shape)
            return base.derive(tensor)

        return self._finish(result, inner, wrap)

    def _apply(self, convert: Callable[[Any], Tensor]) -> tuple[Any, dict[int, Tensor]]:
        """Returns the result, and the tensor that stood for each operand."""
        inner = {id(operand): convert(operand) for operand in self._operands}
        arguments: Any = self._arguments
        arguments = optree.tree_map(lambda arg: inner.get(id(arg), arg), arguments)
        return self._op(*arguments[0], **arguments[1]), inner

    def _finish(self, result: Any, inner: dict[int, Tensor], wrap: Callable[[Tensor], Any]) -> Any:
        outer = {id(inner[id(operand)]): operand for operand in self._written}
        for view in _views(self._written):
            view.base.wrote()

        def restore(value: Any) -> Any:
            if id(value) in outer:
                return outer[id(value)]
            return wrap(value) if isinstance(value, Tensor) else value

        return optree.tree_map(restore, result)


def _keep_own_rows(view: View, values: Tensor, full_base: Tensor) -> None:
    """`values` is `view` of `full_base`, after an operator has written to it."""
    base = view.base
    if view.is_split:
        view.local().copy_(values[base.group.rows(len(values))])
    elif base.is_split:
        base.local.copy_(full_base[base.group.rows(len(full_base))])


def _one_by_one(op: Any, args: tuple, kwargs: dict) -> list[Any] | None:
    """Run a `_foreach` operator item by item, so that it never gathers a whole model at once."""
    if op._overloadname == "Tensor" and len(args) == 4:  # `addcmul`, with a factor for each item.
        op, args = op.overloadpacket.ScalarList, (*args[:3], args[3].tolist())
    if len({len(arg) for arg in args if isinstance(arg, list)}) > 1:
        raise ValueError(f"The lists that are given to {op} must have the same length.")
    results: list[Any] = []
    for index in range(len(args[0] if isinstance(args[0], list) else args[1])):
        own = tuple([arg[index]] if isinstance(arg, list) else arg for arg in args)
        if not _views(own):
            results += op(*own, **kwargs) or []
        elif op is aten._foreach_norm.Scalar:
            options = dict(zip(["ord", "dtype"], own[1:], strict=False)) | kwargs
            results.append(run(aten.linalg_vector_norm.default, (own[0][0],), options))
        else:
            results += _Call(op, own, kwargs).run() or []
    return results if op._schema.returns else None


@cache
def _is_elementwise(op: Any) -> bool:
    """In-place operators often lack the tag, so this also asks their out-of-place form."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if name.startswith("_foreach_"):
        return name.removeprefix("_foreach_") not in ("norm", "max", "powsum", "mm")
    pure = getattr(getattr(aten, name, None), op._overloadname, op)
    is_tagged = torch.Tag.pointwise in {*op.tags, *pure.tags}
    return name in _UNTAGGED or (is_tagged and name not in ("max", "min", "equal"))


def _is_reduction(op: Any, view: View, args: tuple, kwargs: dict) -> bool:
    """Whether `op` of the ranks' results is `op` of the full tensor."""
    rounds_twice = view.like.is_floating_point() and view.like.itemsize < 4
    if rounds_twice or not view.is_split or not view.like.numel():
        return False
    if op is aten.linalg_vector_norm.default:
        options = dict(zip(["ord", "dim", "keepdim"], args[1:], strict=False)) | kwargs
        return options.get("ord", 2) > 0 and not (options.get("dim") or options.get("keepdim"))
    return op in _REDUCTIONS


def _reduce(op: Any, view: View, args: tuple, kwargs: dict) -> View:
    base, local, rows = view.base, view.local(), len(view.like)
    own = op(local if local.numel() else local.new_zeros(1), *args[1:], **kwargs)
    with base.together(op.overloadpacket.__name__):
        parts = base.group.gather_rows(own[None], torch.Size([base.group.size]))
    holders = len(range(0, rows, -(-rows // base.group.size)))  # The last ranks may have no rows.
    return base.derive(op(parts[:holders], *args[1:], **kwargs))


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, View | Tensor)]


def _views(tree: Any) -> list[View]:
    return [leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, View)]


def _shape(operand: Any) -> torch.Size:
    return operand.like.shape if isinstance(operand, View) else operand.shape


def _has_rows(operand: View | Tensor, shape: torch.Size) -> bool:
    """Whether dim 0 of `operand` is that of a result of this `shape`, and is not broadcast."""
    own = _shape(operand)
    return len(own) == len(shape) and own[0] == shape[0]
