"""Refusing to read the module's own copy of a weight that trains.

Binding replaces a parameter in its slots. A list, a closure or a view that was made earlier still
has the initial values, where plain PyTorch would give the trained ones.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import optree
from torch import Tensor, nn

from funcshard.module.overlaps import views_in_attributes
from funcshard.module.slots import Slots
from funcshard.module.watched import unwatched

_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_NO_VALUES = {"size", "dim", "numel", "stride", "element_size", "data_ptr", "get_device", "__len__"}
_NO_VALUES |= {"requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "__hash__"}
_NO_VALUES |= {"__repr__", "__format__", "new"}
_READ_ONLY_THE_FIRST = {"to", "type_as", "view_as", "expand_as", "reshape_as"}

_guarded: list[list[tuple[Any, str]]] = []
"""For each open block, its tensors and the weight that each is a copy of."""


def stale_error(names: str) -> ValueError:
    return ValueError(
        f"The loss uses the module's own copy of {names}, which does not train. Something has "
        "held the parameter or a view of it since before the step, such as a list or a closure. "
        "Read it from the `model` that the loss function is given, as in `model.layer.weight`. To "
        "keep its initial values, take a .detach().clone() before the step."
    )


class _StaleTensor(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Any, classes: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        for argument in optree.tree_leaves(_read_by(func, args, kwargs)):
            if isinstance(argument, _StaleTensor):
                names = (name for block in _guarded for each, name in block if each is argument)
                raise stale_error(next(names))
        with unwatched():
            return func(*args, **kwargs or {})


class _StaleParameter(_StaleTensor, nn.Parameter):
    pass


_STALE: dict[type, type] = {Tensor: _StaleTensor, nn.Parameter: _StaleParameter}
_OWN = {stale: own for own, stale in _STALE.items()}


def _read_by(func: Any, args: tuple, kwargs: dict | None) -> Any:
    """The arguments whose values matter. A shape, dtype or device cannot go stale."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return args if getattr(func.__self__, "__name__", "") in _PROPERTIES_WITH_VALUES else ()
    if name in _NO_VALUES or name.startswith(("new_", "is_")) or name.endswith("_like"):
        return args[1:], kwargs
    return args[:1] if name in _READ_ONLY_THE_FIRST else (args, kwargs)


class OwnCopies:
    """The module's own parameters, and the views of them that it keeps in attributes."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._views: list[tuple[str, Callable[[], Any]]] = [
            (name, weakref.ref(view))
            for name, view in views_in_attributes(slots, slots.parameters())
        ]

    @contextmanager
    def unreadable(self, trainable: Collection[str], parameters: bool = True) -> Iterator[None]:
        """Reading one raises in this block, if it is a copy of a `trainable` leaf."""
        copies = self._views + list(self._slots.originals.items() if parameters else ())
        guarded = [
            (t, name) for name, ref in copies if name in trainable and type(t := ref()) in _STALE
        ]
        try:
            _guarded.append(guarded)
            for tensor, _ in guarded:  # A view of two weights comes twice.
                tensor.__class__ = _STALE.get(type(tensor), type(tensor))
            yield
        finally:
            for tensor, _ in guarded:
                tensor.__class__ = _OWN.get(type(tensor), type(tensor))
            _guarded.pop()
