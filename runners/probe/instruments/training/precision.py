"""Records the lowest precision that the first steps compute in, which sets their rounding error.

It is read off the autograd graph: a patch of `autocast` would break TorchScript, and would miss
FSDP's mixed precision and casts made by hand.
"""

from __future__ import annotations

from typing import Any

from ...instrument import Instrument, Step

STEPS = 8
MOST_NODES = 400
_COARSEST_FIRST = ("torch.bfloat16", "torch.float16")


class Precision(Instrument):
    name = "precision"

    def attach(self) -> None:
        self._seen: set[str] = set()
        self._walks = 0

    def on_rank(self) -> None:
        if self._walks > STEPS:
            self.attach()

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        self._walks += 1
        if self._walks > STEPS:
            return
        nodes: list[Any] = [getattr(root, "grad_fn", None) for root in roots]
        visited = {None}
        while nodes and len(visited) < MOST_NODES:
            node = nodes.pop()
            if node not in visited:
                visited.add(node)
                self._seen.update(_dtypes(node))
                nodes += [following for following, _ in node.next_functions]

    def after_update(self, step: Step) -> None:
        if step.number <= STEPS:
            lowest = next((dtype for dtype in _COARSEST_FIRST if dtype in self._seen), None)
            step.fields["autocast"] = lowest and lowest.removeprefix("torch.")


def _dtypes(node: Any) -> list[str]:
    if hasattr(node, "_input_metadata"):
        return [str(metadata.dtype) for metadata in node._input_metadata]
    # Older torch shows no dtypes. There, a parameter that is cast before use means autocast.
    cast = type(node).__name__ == "ToCopyBackward0"
    return [_COARSEST_FIRST[0]] if cast and hasattr(node.next_functions[0][0], "variable") else []
