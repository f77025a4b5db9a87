"""Following a loss function's torch calls, to give a form to what depends on the batch."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from funcshard.module.tracked import unwatched
from funcshard.runtime.interrupts import interruptible
from funcshard.runtime.overrides import keywords_of
from funcshard.weighing.calls import Call, name_of
from funcshard.weighing.forms import RAGGED, ROWS, Form, Made, Rows, Terms, joined
from funcshard.weighing.numbers import Origin, running_origin
from funcshard.weighing.rules import Rules, count_labels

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
        origin: Callable[[Any, str], Origin] = lambda *_: running_origin(),
    ) -> None:
        super().__init__()
        self._forms: dict[int, tuple[Callable[[], Tensor | None], Form]] = {}
        self._rules = Rules(rows, self.form_of, origin, seeds_layers=tensors == [])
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

    def watch(self, forward: Callable, args: tuple, kwargs: dict) -> tuple[Any, bool]:
        """A module's result, and whether `note_unwatched` would have told as much of it."""
        before = dict(self._forms)
        result = interruptible(forward, *args, **kwargs)
        new = (entry for key, entry in self._forms.items() if before.get(key) is not entry)
        if any(isinstance(form, Terms) and tensor() is not None for tensor, form in new):
            return result, False
        after, self._forms = self._forms, before
        outputs, form = _tensors_in(result, depth=3), self._form_of_outputs(args, kwargs)
        # A result that has no form here comes from the weights alone, or from compiled code.
        if not all(each.ndim and after.get(id(each), (None, None))[1] == form for each in outputs):
            self._forms = after
            return result, False
        self.note_unwatched(args, kwargs, result)
        return result, True

    def note_unwatched(self, args: tuple, kwargs: dict, result: Any) -> bool:
        """Give a module's result the form of its input. Returns whether it has no scalar."""
        outputs, form = _tensors_in(result, depth=3), self._form_of_outputs(args, kwargs)
        for tensor in outputs:
            self._mark(tensor, form)
        return all(each.ndim for each in outputs)

    def _form_of_outputs(self, args: tuple, kwargs: dict) -> Form | None:
        forms = self._forms_in(_tensors_in((*args, *kwargs.values()), depth=2))
        rows = [form for form in forms if isinstance(form, Rows)]
        return joined(rows[:1]) if rows else self._rules.of_layer(forms)


def _tensors_in(value: Any, depth: int = 1) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if not depth or not isinstance(value, tuple | list | dict) or isinstance(value, torch.Size):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [tensor for item in items for tensor in _tensors_in(item, depth - 1)]
