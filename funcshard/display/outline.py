"""The module tree behind a list of leaf names, folded and cut to fit on a screen."""

import heapq
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import NamedTuple

MOST_ROWS = 24
_MOST_CHILDREN = 12


class Entry(NamedTuple):
    """A leaf."""

    path: Sequence[str]
    size: int
    role: str
    dtype: str


@dataclass(eq=False)
class Node:
    """A module, a leaf, or several that are alike. Sizes are totals over all of those."""

    label: str
    sizes: Counter[str]
    """Elements, by role."""
    dtypes: set[str]
    children: list["Node"] = field(default_factory=list)
    pattern: Hashable = None
    """Equal for nodes that differ in nothing but their own name."""


def outline(entries: Sequence[Entry]) -> list[tuple[int, Node]]:
    """The rows to show, each with its depth. The first is the whole model."""
    root = _node("all", entries, 0)
    return list(_rows(root, _worth_opening(root), 0))


def _node(label: str, entries: Sequence[Entry], depth: int) -> Node:
    if len(entries) == 1 and len(entries[0].path) == depth:
        _, size, role, dtype = entries[0]
        return Node(label, Counter({role: size}), {dtype}, pattern=(size, role, dtype))
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.path[depth], []).append(entry)
    children = [_node(key, group, depth + 1) for key, group in groups.items()]
    pattern = tuple((child.label, child.pattern) for child in children)
    node = _sum(label, children)
    node.children, node.pattern = _fold(children), pattern
    return node


def _sum(label: str, nodes: Sequence[Node]) -> Node:
    total = Node(label, Counter(), set())
    for node in nodes:
        total.sizes.update(node.sizes)
        total.dtypes |= node.dtypes
    return total


def _fold(siblings: list[Node]) -> list[Node]:
    """Blocks that are alike and differ in name by a number become one. Too many are cut off."""
    kinds: dict[Hashable, list[Node]] = {}
    for node in siblings:
        kinds.setdefault((re.sub(r"\d+", "0", node.label), node.pattern), []).append(node)
    folded = [_merge(_span([node.label for node in kind]), kind) for kind in kinds.values()]
    if len(folded) <= _MOST_CHILDREN:
        return folded
    # Rare roles go first: one unused head among a hundred blocks is what the reader looks for.
    roles = Counter(frozenset(node.sizes) for node in folded)
    ranked = sorted(folded, key=lambda node: (roles[frozenset(node.sizes)], -node.sizes.total()))
    kept, rest = ranked[: _MOST_CHILDREN - 1], ranked[_MOST_CHILDREN - 1 :]
    return [*filter(set(kept).__contains__, folded), _sum(f"({len(rest)} more)", rest)]


def _merge(label: str, alike: Sequence[Node]) -> Node:
    if len(alike) == 1:
        return alike[0]
    node = _sum(label, alike)
    families = zip(*(each.children for each in alike), strict=True)
    node.children = [_merge(family[0].label, family) for family in families]
    return node


def _span(labels: list[str]) -> str:
    """As a shell would write them: `ln_{1,2}` or `{0..11}`."""
    columns = zip(*(re.split(r"(\d+)", label) for label in labels), strict=True)
    return "".join(_braces(list(dict.fromkeys(column))) for column in columns)


def _braces(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > 2 and all(int(b) == int(a) + 1 for a, b in pairwise(parts)):
        return f"{{{parts[0]}..{parts[-1]}}}"
    return f"{{{','.join(parts if len(parts) <= 4 else [*parts[:2], '...', parts[-1]])}}}"


def _flattened(node: Node) -> Node:
    """`base_model.model.transformer` is one row."""
    while len(node.children) == 1:
        child = node.children[0]
        node = Node(f"{node.label}.{child.label}", node.sizes, node.dtypes, child.children)
    return node


def _worth_opening(root: Node) -> dict[Node, list[Node]]:
    """The children to show for each node. Mixed modules are opened first, and then large ones."""
    opened: dict[Node, list[Node]] = {}
    order, rows = count(), 1
    waiting = [(False, 0, next(order), root)]
    while waiting:
        node = heapq.heappop(waiting)[-1]
        if rows + len(node.children) > MOST_ROWS:
            continue
        rows += len(node.children)
        opened[node] = [_flattened(child) for child in node.children]
        for child in opened[node]:
            uniform = len(child.sizes) == 1
            # Show a layer's weight and bias only if their roles differ.
            if not uniform or any(grandchild.children for grandchild in child.children):
                heapq.heappush(waiting, (uniform, -child.sizes.total(), next(order), child))
    return opened


def _rows(node: Node, opened: dict[Node, list[Node]], depth: int) -> Iterator[tuple[int, Node]]:
    yield depth, node
    for child in opened.get(node, ()):
        yield from _rows(child, opened, depth + 1)
