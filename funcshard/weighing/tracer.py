"""Following a loss function's torch calls, to give each tensor that depends on the batch a form.

A model spends nearly all its calls in repeated blocks, which reduce nothing over the batch. Once
a block has shown that, it runs unwatched.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from funcshard.module.tracked import unwatched
from funcshard.runtime.interrupts import interruptible
from funcshard.runtime.overrides import keywords_of
from funcshard.weighing.forms import RAGGED, ROWS, Form, Made, Rows, Terms
from funcshard.weighing.numbers import Scope, running_scopes
from funcshard.weighing.rules import Call, Rules, count_labels, name_of

_READS = {Tensor.item, Tensor.__int__, Tensor.__float__}
_reduces: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
"""Whether a block has returned a scalar, for those that have been watched."""


class Tracer(TorchFunctionMode):
    """Watches one call of a loss function, on a microbatch of `rows` examples.

    Args:
        tensors: Those of the microbatch, or `None` if it holds no examples.
        is_guess: Whether `rows` may be wrong.
    """

    def __init__(
        self,
        tensors: list[Tensor] | None,
        rows: int,
        is_guess: bool,
        scopes: Callable[[], list[Scope]] = running_scopes,
    ) -> None:
        super().__init__()
        self._forms: dict[int, tuple[Callable[[], Tensor | None], Form]] = {}
        self._rules = Rules(rows, self.form_of, scopes, seeds_layers=tensors == [])
        self.compiled_counts: list[Tensor] = []
        """Of the means over labels in code that the user has compiled, which is not followed."""
        for tensor in tensors or ():
            is_even = tensor.ndim and tensor.size(0) == rows and not is_guess
            self._mark(tensor, ROWS if is_even else RAGGED if tensor.ndim else Made.ANY)

    def form_of(self, value: Any) -> Form | None:
        entry = self._forms.get(id(value))
        return entry[1] if entry is not None and entry[0]() is value else None

    def _mark(self, tensor: Tensor, form: Form | None) -> None:
        if form is None:
            self._forms.pop(id(tensor), None)
        else:
            self._forms[id(tensor)] = weakref.ref(tensor), form

    def _forms_in(self, values: Iterable[Any]) -> list[Form]:
        found: list[Form] = []
        for value in values:
            if type(value) in (tuple, list):
                found += filter(None, map(self.form_of, value))
            elif (form := self.form_of(value)) is not None:
                found.append(form)
        return found

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            self._note_compiled(function, args, kwargs or {})
            return function(*args, **kwargs or {})
        result = function(*args, **(kwargs := keywords_of(function, kwargs)))
        written = args[0] if function is Tensor.__setitem__ else result
        if outputs := _tensors_in(written):
            forms = self._forms_in((*args, *kwargs.values()) if kwargs else args)
            with unwatched():
                form = self._rules(Call(name_of(function), args, kwargs, outputs[0], forms))
            for tensor in outputs:
                self._mark(tensor, form)
        elif function in _READS and isinstance(form := self.form_of(args[0]), Terms):
            self._rules.counts_read.update([result] * form.is_sum)
        return result

    def _note_compiled(self, function: Any, args: tuple, kwargs: dict) -> None:
        """Dynamo passes the arguments as the user wrote them."""
        if function is nn.functional.cross_entropy and kwargs.get("reduction", "mean") == "mean":
            given = dict(zip(("input", "target", "weight"), args, strict=False)) | kwargs
            if not given["target"].is_floating_point():
                options = given.get("ignore_index", -100), given.get("weight")
                self.compiled_counts.append(count_labels(given["target"], *options))

    def run_block(
        self, block: nn.Module, forward: Callable, is_compiled: bool, args: tuple, kwargs: dict
    ) -> Any:
        forms = self._forms_in(args) or self._forms_in(kwargs.values())
        if is_compiled or _reduces.get(block) is False:
            self.__exit__(None, None, None)
            try:
                result = interruptible(forward, *args, **kwargs)
            finally:
                self.__enter__()
        else:
            before = dict(self._forms)
            result = interruptible(forward, *args, **kwargs)
            _reduces[block] = _reduces.get(block) or self._has_new_terms(before)
            if _reduces[block]:
                return result
            self._forms = before  # The first call must find what later ones will.
        rows = [form for form in forms if isinstance(form, Rows)]
        form = Rows(rows[0].is_ragged) if rows else self._rules.of_layer(forms)
        for tensor in _tensors_in(list(result.values()) if isinstance(result, dict) else result):
            self._mark(tensor, form)
        return result

    def _has_new_terms(self, before: dict[int, Any]) -> bool:
        new = (entry for key, entry in self._forms.items() if before.get(key) is not entry)
        return any(isinstance(form, Terms) and tensor() is not None for tensor, form in new)


class Forwards:
    """What stands in for the `forward` of a model's blocks while a tracer runs.

    Each is made once, since Dynamo would compile a model again for a new one.
    """

    def __init__(self) -> None:
        self._made: dict[nn.Module, partial] = {}

    def __call__(self, block: nn.Module, forward: Callable, is_compiled: bool) -> Callable:
        if block not in self._made or self._made[block].args[1:] != (forward, is_compiled):
            self._made[block] = partial(_run_block, block, forward, is_compiled)
        return self._made[block]


def _run_block(
    block: nn.Module, forward: Callable, is_compiled: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        if isinstance(tracer := _get_current_function_mode(), Tracer):
            return tracer.run_block(block, forward, is_compiled, args, kwargs)
        return interruptible(forward, *args, **kwargs)
    return forward(*args, **kwargs)


def _tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    is_sequence = isinstance(result, tuple | list) and not isinstance(result, torch.Size)
    return [item for item in result if isinstance(item, Tensor)] if is_sequence else []
