"""Groups a run's pieces into parameters. A name may mean another one on each pipeline stage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracker.analysis.steps import Parameter
from tracker.compare.layouts import Layout, groupings, layouts
from tracker.compare.pieces import GRADIENTS, START, Piece
from tracker.compare.sketch import SUM, Floats

Stages = dict[int, int]  # of each rank


@dataclass(frozen=True, eq=False)
class Unit:
    """The shards and copies of one parameter."""

    pieces: tuple[Piece, ...]
    stage: int = 0
    parts: tuple["Unit", ...] = ()  # where it stands for several that the other run has fused

    @property
    def parameter(self) -> Parameter:
        return self.pieces[0].parameter

    @property
    def name(self) -> str:
        return self.parameter.name

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(part.name for part in self.parts) or (self.name,)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def block(self) -> tuple[int, str]:
        """Within a block, names are distinct and follow the model's order."""
        return self.stage, self.parameter.model

    @property
    def ranks(self) -> set[int]:
        return {rank for piece in self.pieces for rank in piece.ranks}

    @cached_property
    def layouts(self) -> list[Layout]:
        return layouts(self.pieces)

    @cached_property
    def norms(self) -> Floats:
        """Those that its initial weights have under some layout."""
        return np.array([copies[0] for copies in self._norms_of_copies])

    @cached_property
    def agreed_norms(self) -> list[float]:
        """Those that all copies have."""
        return [norms[0] for norms in self._norms_of_copies if np.ptp(norms) <= 1e-6 * norms[0]]

    @cached_property
    def _norms_of_copies(self) -> list[Floats]:
        squares = np.array([piece.sketch.squares[START] for piece in self.pieces])
        return [np.sqrt(squares[np.array(groups)].sum(1)) for groups in groupings(len(squares))]

    @cached_property
    def is_constant(self) -> bool:
        """Whether it starts as all ones, or the like, which says nothing of what it is."""
        starts = [piece.sketch[START] for piece in self.pieces]
        total, size = sum(s.values[SUM] for s in starts), sum(s.size for s in starts)
        return bool(abs(total) ** 2 >= (1 - 1e-5) * sum(s.squares for s in starts) * size)

    @cached_property
    def learns(self) -> bool:
        return any(piece.sketch.values[GRADIENTS].any() for piece in self.pieces)


def units_of(pieces: Sequence[Piece], stages: Stages) -> list[Unit]:
    found: dict[tuple[int, str, str], list[Piece]] = {}
    for piece in pieces:
        # The probe can read no values of some tensors, such as quantised ones.
        if piece.sketch.seen[START]:
            key = (stages[piece.ranks[0]], piece.parameter.model, piece.parameter.name)
            found.setdefault(key, []).append(piece)
    units = [Unit(tuple(own), stage) for (stage, _, _), own in found.items()]
    filled = (unit for unit in units if any(piece.sketch.size for piece in unit.pieces))
    return sorted(filled, key=lambda unit: unit.stage)


def stagings(pieces: Sequence[Piece]) -> Iterator[Stages]:
    """The ways in which the ranks may form pipeline stages, starting with a single stage."""
    names: dict[int, list[str]] = {}
    for piece in pieces:
        for rank in piece.ranks:
            names.setdefault(rank, []).append(piece.parameter.name)
    ranks = sorted(names)
    alike: dict[frozenset[str], list[int]] = {}
    for rank in ranks:
        alike.setdefault(frozenset(names[rank]), []).append(rank)
    regular = [[[ranks[i] for i in group] for group in groups] for groups in groupings(len(ranks))]
    options = [[ranks], list(alike.values()), *reversed(regular)]
    declared = {piece.parameter.ddp for piece in pieces}
    declared |= {axis.ranks for piece in pieces for axis in piece.parameter.mesh}
    tried = []
    for groups in options:
        stages = {rank: stage for stage, group in enumerate(groups) for rank in group}
        spans = ({stages[rank] for rank in group if rank in stages} for group in declared)
        if stages not in tried and all(len(span) <= 1 for span in spans):
            tried.append(stages)
            yield stages
