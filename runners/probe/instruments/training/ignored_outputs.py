"""Tells a spare head from a part that is cut off from the loss, by one forward pass's graph.

Autograd numbers its nodes as it makes them. So a number that is missing from the loss's graph is an
operation that the loss leaves out, and the numbers after a module's call are what came next.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...device.tensors import autograd_nodes

MAX_CALLS, MAX_OUTPUT_NODES, MAX_LOSS_NODES = 256, 256, 1 << 16
NEXT_NODES = 2  # a linear layer transposes its weight before it takes its input


class _Call(NamedTuple):
    module: int
    upstream: set[int]  # the nodes that its output comes from
    end: int  # the number of the next node


class IgnoredOutputs:
    """It keeps numbers, and so no part of the graph."""

    def __init__(self, modules: set[int]) -> None:
        self._modules = modules  # the ids of those that get no gradient
        self._calls: list[_Call] | None = []  # None once the pass is over
        self._first = 0
        self._branches: set[int] = set()
        self._used: set[int] = set()

    def begin(self) -> None:
        self._first = _next_number()

    def see_output(self, module: Any, output: Any) -> None:
        calls = self._calls
        if calls is not None and id(module) in self._modules and len(calls) < MAX_CALLS:
            outputs = sys.modules["torch"].utils._pytree.tree_flatten(output)[0]
            if upstream := set(_numbered(outputs, MAX_OUTPUT_NODES)):
                calls.append(_Call(id(module), upstream, _next_number()))

    def see_loss(self, roots: list[Any]) -> None:
        calls, self._calls = self._calls, None
        if not calls or not (reached := _numbered(roots, MAX_LOSS_NODES)):
            return
        left_out = set(range(self._first, max(reached))) - reached.keys()
        for call in calls:
            left_out -= {*call.upstream, call.end}  # a head may end in a squeeze or a sigmoid
        if left_out:  # as is a loss term that went through `item`
            return
        for call in calls:
            if not call.upstream.isdisjoint(reached):
                self._branches.add(call.module)
            following = (reached.get(call.end + offset) for offset in range(NEXT_NODES))
            if any(node is not None and _takes_a_constant(node) for node in following):
                self._used.add(call.module)

    def are_ignored(self, modules: set[int]) -> bool:
        """Whether they branch off parts that learn, and nothing is computed from their outputs."""
        return not self._branches.isdisjoint(modules) and self._used.isdisjoint(modules)


def _next_number() -> int:
    number: int = sys.modules["torch"].autograd._get_sequence_nr()
    return number


def _numbered(tensors: Iterable[Any], limit: int) -> dict[int, Any]:
    """Parameters' nodes all have the highest number, and in old torch no node shows its own."""
    roots = [one for one in tensors if isinstance(one, sys.modules["torch"].Tensor)]
    nodes = (node for node in autograd_nodes(roots, limit) if hasattr(node, "_sequence_nr"))
    end = _next_number()
    return {number: node for node in nodes if (number := node._sequence_nr()) < end}


def _takes_a_constant(node: Any) -> bool:
    """As the sum does in `x + block(x).detach()`."""
    return any(source is None for source, _ in node.next_functions)
