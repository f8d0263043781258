"""Finds the pieces of master weights and flat buffers that stand for each parameter of a step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

from ...core import Instrument, Probe, Step
from ...events import ParameterRow
from ...models.optimizers import Engine
from ...models.pieces import Piece
from ...models.placement import Placements


class Pieces(Instrument):
    """It records nothing itself."""

    name = "pieces"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        # Of adapters whose pieces no engine updates.
        self.sources: list[Callable[[], Iterable[Piece]]] = []
        self._rows: dict[int, ParameterRow] = {}  # by the id of a parameter

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        self._rows = placements.rows

    def of(self, step: Step) -> dict[int, list[Piece]]:
        """This rank's, by position. It walks every parameter, so ask only at chosen steps."""
        sources = list(self.sources)
        if isinstance(step.optimizer, Engine):
            sources.append(step.optimizer.pieces)
        pieces = [piece for source in sources for piece in source()]
        if not pieces:
            return {}
        positions = {(row.model, row.name): at for at, row in enumerate(step.rows)}
        found: dict[int, list[Piece]] = {}
        for piece in pieces:
            if piece.size and (row := self._rows.get(id(piece.parameter))) is not None:
                module, dot, own = row.name.rpartition(".")
                key = row.model, module + dot + (piece.name or own)
                if key in positions:
                    found.setdefault(positions[key], []).append(piece)
        return found
