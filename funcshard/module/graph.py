"""Questions about an autograd graph."""

from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

Edge = tuple[Any, int]
"""A node of an autograd graph, and the number of one of its inputs."""


def upstream(node: Any) -> set[Edge]:
    """The edges of an autograd graph that lie behind `node`."""
    seen: set[Edge] = set()
    stack = [node]
    while stack:
        for edge in getattr(stack.pop(), "next_functions", ()):
            if edge not in seen:
                seen.add(edge)
                stack.append(edge[0])
    return seen


def may_communicate(loss: Tensor) -> bool:
    """Whether backward runs any code but the formulas of torch's own local operators."""
    nodes = filter(None, {loss.grad_fn, *(node for node, _ in upstream(loss.grad_fn))})
    return any(isinstance(node, BackwardCFunction) or "CppNode" in node.name() for node in nodes)


def leaves_behind(loss: Tensor) -> list[Tensor]:
    """The tensors that backward from `loss` would give a gradient."""
    return [node.variable for node, _ in upstream(loss.grad_fn) if hasattr(node, "variable")]
