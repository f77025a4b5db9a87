"""Where a Python number that scales a reduction comes from.

`total / 8` is a scaled sum if the code says 8, and a mean if it says `len(x)`. torch sees only the
number, so this reads the operand's expression in the bytecode. The instructions' source positions
tell which of them make up an expression.
"""

import dis
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from funcshard.runtime.interrupts import interruptible

Origin = Literal["constant", "parameter", "rows", "unknown"]
"""A parameter is one of a function that the loss function calls. Rows are a leading size."""

Expression = Sequence["_Instruction"]

_SIZES = frozenset({"len", "shape", "size"})
_MEASURES = _SIZES | {"numel", "nelement", "item", "tolist"}
_NAMED = "LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME"
_LITERALS = "LOAD_CONST", "LOAD_SMALL_INT"
_NO_PART = {"PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_RANK: dict[Origin, int] = {"constant": 0, "parameter": 1, "rows": 2, "unknown": 3}


class Site(NamedTuple):
    """An operator or a call in the user's code."""

    codes: tuple[CodeType, ...]
    """Of the function that has it, and of others out to the loss function, which comes last."""
    offset: int


def running_origin() -> Origin:
    """That of the number in the torch call that the user's code is making."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    inside = takewhile(lambda frame: not _calls_the_loss_function(frame), stack)
    frames = [f for f in inside if not _module(f).startswith(("torch.", "funcshard."))]
    if not frames:
        return "unknown"
    return origin_at(Site(tuple(frame.f_code for frame in frames), frames[0].f_lasti))


def traced_origin(codes: Collection[CodeType], line: int, number: float, symbol: str) -> Origin:
    """A graph knows only the line. `codes` go from that line's out to the loss function's.

    Of the operators there, those that scale by another literal are ruled out.
    """
    code, origins = next(iter(codes)), []
    for at in _instructions(code):
        if at.argrepr.rstrip("=") == symbol and at.start[0] == line:
            literals = [e[0].argval for e in _operands(code, at.offset) if _is_literal(e)]
            if not literals or number in literals:
                origins.append((bool(literals), origin_at(Site(tuple(codes), at.offset))))
    if any(is_literal for is_literal, _ in origins):
        return "constant"
    return min((origin for _, origin in origins), key=_RANK.__getitem__, default="unknown")


@lru_cache(maxsize=1024)
def origin_at(site: Site) -> Origin:
    """The other operand is a tensor from the batch, so its origin is unknown or a parameter."""
    operands = _operands(site.codes[0], site.offset)
    origins = [_origin(each, site.codes, frozenset()) for each in operands]
    if "parameter" in origins and any(map(_measures, operands)):
        return max(origins, key=_RANK.__getitem__)
    return min(origins, key=_RANK.__getitem__, default="unknown")


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _calls_the_loss_function(frame: FrameType) -> bool:
    """Spared modules are called through `interruptible` too, from this package."""
    is_call = frame.f_code is interruptible.__code__ and frame.f_back is not None
    return is_call and not _module(frame.f_back).startswith(f"{__package__}.")  # type: ignore[arg-type]


class _Instruction(NamedTuple):
    opname: str
    argval: Any
    argrepr: str
    offset: int
    start: tuple[int, int]
    end: tuple[int, int]
    """Its expression's line and column in the source."""
    joins: bool
    """Whether several branches lead to it."""


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[_Instruction]:
    found: list[_Instruction] = []
    joins = False
    for each in dis.get_instructions(code):
        joins |= each.is_jump_target
        if each.opname not in _NO_PART:
            line, end_line, column, end_column = (at or 0 for at in each.positions or [0] * 4)
            span = (line, column), (end_line, end_column)
            found.append(
                _Instruction(each.opname, each.argval, each.argrepr, each.offset, *span, joins)
            )
            joins = False
    return [part for pair in pairwise([*found, found[-1]]) for part in _unfused(*pair)]


def _unfused(fused: _Instruction, following: _Instruction) -> list[_Instruction]:
    """From 3.13 on, one instruction may load or store two variables, with the first's position."""
    if fused.opname.count("_FAST") < 2:
        return [fused]
    first, second = re.findall("(?:LOAD|STORE)_FAST", fused.opname)
    is_next = following.start >= fused.end or first == "STORE_FAST"
    at = following.start if is_next else (fused.end[0], fused.end[1] + 1)
    other = fused._replace(opname=second, argval=fused.argval[1], start=at, end=at, joins=False)
    return [fused._replace(opname=first, argval=fused.argval[0]), other]


def _expression_before(instructions: Expression, end: int) -> Expression:
    """What computes the value on top of the stack at `instructions[end]`, unless that branches."""
    if instructions[end].joins or not end:
        return []
    root = instructions[end - 1]
    earlier = instructions[end - 1 :: -1]
    return [*takewhile(lambda i: root.start <= i.start <= i.end <= root.end, earlier)][::-1]


def _operands(code: CodeType, offset: int) -> list[Expression]:
    """Those of a binary operator, or the last argument of a call such as `total.div(8)`."""
    instructions = _instructions(code)
    at = max(number for number, each in enumerate(instructions) if each.offset <= offset)
    right = _expression_before(instructions, at)
    if instructions[at].opname != "BINARY_OP" or not right:
        return [right] if instructions[at].opname == "CALL" else []
    return [_expression_before(instructions, at - len(right)), right]


def _is_literal(expression: Expression) -> bool:
    return len(expression) == 1 and expression[0].opname in _LITERALS


def _names(expression: Expression) -> set[str]:
    return {each.argval for each in expression if each.opname in _NAMED}


def _measures(expression: Expression) -> bool:
    return not _MEASURES.isdisjoint(_names(expression))


def _variables(expression: Expression, verb: str = "LOAD") -> Iterator[str]:
    for each in expression:
        if f"{verb}_FAST" in each.opname or each.opname == f"{verb}_DEREF":
            yield each.argval


def _origin(expression: Expression, codes: tuple[CodeType, ...], seen: frozenset[str]) -> Origin:
    if not expression or _is_unpacking(expression[-1]):
        return "unknown"
    names, literals = _names(expression), {i.argval for i in expression if i.opname in _LITERALS}
    if _measures(expression):
        numbers = {each for each in literals if isinstance(each, int | float)}
        is_leading = numbers == (set() if "len" in names else {0})
        computes = any(i.opname == "BINARY_OP" and i.argrepr != "[]" for i in expression)
        return "rows" if names <= _SIZES | {"float"} and is_leading and not computes else "unknown"
    assigned = {i.argval for code in codes for i in _instructions(code) if i.opname == "STORE_ATTR"}
    if names & assigned:
        return "unknown"
    origins = [_of_variable(name, codes, seen) for name in _variables(expression)]
    worst: Origin = max(origins, key=_RANK.__getitem__, default="constant")
    is_called = worst == "parameter" and any(each.opname == "CALL" for each in expression)
    return "unknown" if is_called or (worst == "rows" and len(expression) > 1) else worst


def _of_variable(name: str, codes: tuple[CodeType, ...], seen: frozenset[str]) -> Origin:
    code, instructions = codes[0], _instructions(codes[0])
    if name in seen:  # It grows in a loop.
        return "unknown"
    if name in code.co_freevars:
        owners = (at for at, outer in enumerate(codes) if name in outer.co_cellvars)
        owner = next(owners, None)
        return "constant" if owner is None else _of_variable(name, codes[owner:], seen)
    origins: list[Origin] = []
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if name in parameters and name != "self":
        is_batch = name in [each for each in parameters if each != "self"][1:2]
        origins.append(
            "parameter" if code is not codes[-1] else "unknown" if is_batch else "constant"
        )
    for at, each in enumerate(instructions):
        if name in _variables([each], "STORE"):
            origins.append(_origin(_expression_before(instructions, at), codes, seen | {name}))
    return max(origins, key=_RANK.__getitem__, default="constant" if name == "self" else "unknown")


def _is_unpacking(instruction: _Instruction) -> bool:
    """Whether the value that it leaves is not that of one expression."""
    words = "STORE", "UNPACK", "FOR_ITER", "SWAP", "COPY", "BEFORE_WITH"
    return instruction.opname.startswith(words) or "JUMP" in instruction.opname
