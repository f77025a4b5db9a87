"""Following a loss function's torch calls, to give each tensor that depends on the batch a form.

A model spends nearly all its calls in repeated blocks, which reduce nothing over the batch. Once
a block has shown that, it runs unwatched.

This is the only use of torch's private stack of function modes.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import (
    _get_function_stack_at,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)
from torch.overrides import TorchFunctionMode

from funcshard.module.tracked import unwatched
from funcshard.runtime.interrupts import interruptible
from funcshard.runtime.overrides import keywords_of
from funcshard.weighing.forms import RAGGED, ROWS, Form, Made, Rows, Terms
from funcshard.weighing.numbers import Scope, running_scopes
from funcshard.weighing.rules import Call, Rules, count_labels, name_of

_FACTS = {torch.Size, torch.dtype, torch.device, bool}
_READS = {Tensor.item, Tensor.__int__, Tensor.__float__}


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
        kwargs = keywords_of(function, kwargs) if kwargs else {}
        result = function(*args, **kwargs)
        if type(result) in _FACTS:
            return result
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

    def watch_block(self, forward: Callable, args: tuple, kwargs: dict) -> tuple[Any, bool]:
        """Its result, and whether it has left a reduction over the batch."""
        before = dict(self._forms)
        result = interruptible(forward, *args, **kwargs)
        if not (reduces := self._has_new_terms(before)):
            self._forms = before  # This call must find what those that run unwatched will.
            self.note_block(args, kwargs, result)
        return result, reduces

    def note_block(self, args: tuple, kwargs: dict, result: Any) -> None:
        first = self._forms.get(id(args[0])) if args and type(result) is Tensor else None
        if first is not None and first[1] == ROWS and first[0]() is args[0]:
            self._forms[id(result)] = weakref.ref(result), ROWS
            return
        forms = self._forms_in((*args, *kwargs.values()))
        rows = [form for form in forms if isinstance(form, Rows)]
        form = (RAGGED if rows[0].is_ragged else ROWS) if rows else self._rules.of_layer(forms)
        for tensor in _tensors_in(list(result.values()) if isinstance(result, dict) else result):
            self._mark(tensor, form)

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
        made = self._made.get(block)
        if made is None or made.args[0] != forward:
            # Whether it reduces is learned by its first call, which a compiled one would hide.
            reduces = [False] if is_compiled else made.args[1] if made else []
            made = self._made[block] = partial(_run_block, forward, reduces)
        return made


def _run_block(forward: Callable, reduces: list[bool], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return forward(*args, **kwargs)
    depth = _len_torch_function_stack()
    if not (depth and isinstance(tracer := _get_function_stack_at(depth - 1), Tracer)):
        return interruptible(forward, *args, **kwargs)
    if reduces != [False]:
        result, found = tracer.watch_block(forward, args, kwargs)
        reduces[:] = [found or any(reduces)]
        return result
    _pop_torch_function_stack()
    try:
        result = interruptible(forward, *args, **kwargs)
    finally:
        _push_on_torch_function_stack(tracer)
    tracer.note_block(args, kwargs, result)
    return result


def _tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    is_sequence = isinstance(result, tuple | list) and not isinstance(result, torch.Size)
    return [item for item in result if isinstance(item, Tensor)] if is_sequence else []
