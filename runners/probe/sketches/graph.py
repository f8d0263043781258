"""Walks the autograd graph that a backward pass is about to run."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any


def nodes(roots: list[Any], most: int) -> Iterator[Any]:
    """The nodes nearest to the loss first."""
    waiting: deque[Any] = deque(getattr(root, "grad_fn", None) for root in roots)
    visited: set[Any] = {None}
    while waiting and len(visited) <= most:
        node = waiting.popleft()
        if node not in visited:
            visited.add(node)
            yield node
            waiting.extend(following for following, _ in node.next_functions)
