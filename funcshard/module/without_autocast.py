"""Layers that run with autocast turned off, as routers do. Plain AMP leaves them fp32 weights.

A leaf's dtype is chosen before any forward runs, so the modules' code is searched for such blocks.
One that is elsewhere, as in a loss function, shows when an operator refuses its arguments.
"""

import dis
import inspect
import re
import traceback
from collections.abc import Iterator
from itertools import dropwhile, takewhile
from types import CodeType

import torch
from torch import nn

_MIXED = re.compile(r"(?=.*(bfloat16|half))(?=.*(?<!b)float(?!16))", re.IGNORECASE | re.DOTALL)


def parameters_without_autocast(model: nn.Module) -> Iterator[str]:
    """Those of each module that turns autocast off, and of the children that it then uses."""
    names_of = {cls: _names_without_autocast(cls) for cls in set(map(type, model.modules()))}
    for path, module in model.named_modules(remove_duplicate=False):
        if names := names_of[type(module)]:
            own = (name for name, _ in module.named_parameters(remove_duplicate=False))
            used = (n for n in own if "." not in n or n.partition(".")[0] in names)
            yield from (f"{path}.{name}".lstrip(".") for name in used)


def _names_without_autocast(cls: type) -> set[str]:
    """The attributes that the methods of `cls` name while it is off, and that those call for."""
    bases = (base for base in cls.__mro__ if not base.__module__.startswith("torch.nn."))
    methods = [pair for base in bases for pair in vars(base).items() if inspect.isfunction(pair[1])]
    codes = [(name, getattr(inspect.unwrap(f), "__code__", f.__code__)) for name, f in methods]
    names = {name for _, code in codes for name in _names_in_blocks(code)}
    names |= {name for name, method in methods if _is_decorated(method)}
    while more := {n for name, code in codes if name in names for n in code.co_names} - names:
        names |= more
    return names


def _names_in_blocks(code: CodeType) -> Iterator[str]:
    """Those in the body of each `with autocast(enabled=False)`, or `dtype=torch.float32`."""
    if not any("autocast" in name for name in (*code.co_names, *code.co_freevars)):
        return
    bytecode = dis.Bytecode(code)
    instructions, spans = list(bytecode), bytecode.exception_entries  # type: ignore[attr-defined]

    def is_guarded(instruction: dis.Instruction) -> bool:
        """The body of a `with` has an exception handler."""
        return any(span.start <= instruction.offset < span.end for span in spans)

    for at, instruction in enumerate(instructions):
        if isinstance(instruction.argval, str) and instruction.argval.endswith("autocast"):
            call = takewhile(lambda each: each.opname != "POP_TOP", instructions[at:])
            if any(each.argval is False or each.argval == "float32" for each in call):
                rest = dropwhile(lambda each: not is_guarded(each), instructions[at:])
                body = takewhile(is_guarded, rest)
                yield from (each.argval for each in body if each.opcode in dis.hasname)


def _is_decorated(method: object) -> bool:
    while inspect.isfunction(method) and hasattr(method, "__wrapped__"):
        is_torchs = "autocast" in method.__code__.co_name
        for value in inspect.getclosurevars(method).nonlocals.values() if is_torchs else ():
            if isinstance(value, torch.autocast):
                return not value._enabled or value.fast_dtype == torch.float32
        method = method.__wrapped__
    return False


def explained(error: BaseException, dtype: torch.dtype) -> RuntimeError | None:
    """The error to raise in place of an operator's, if a weight in `dtype` may be its cause."""
    if type(error) is not RuntimeError or "keep_fp32" in str(error) or not _MIXED.match(str(error)):
        return None
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [v for frame in frames for v in frame.f_locals.values() if isinstance(v, nn.Module)]
    innermost = modules[-1].parameters(recurse=False) if modules else ()
    cast = {id(weight) for weight in innermost if weight.dtype == dtype}
    names = [name for each in modules for name, w in each.named_parameters() if id(w) in cast]
    return RuntimeError(
        f"{error}\nfuncshard holds the matrices of layers in {dtype}, and code that autocast does "
        "not reach gets them so. If that is the cause, name those that it needs in fp32: "
        f"precision=fs.Precision({dtype}, keep_fp32={max(names, key=len, default='head.*')!r})."
    )
