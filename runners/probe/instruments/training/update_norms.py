"""Records how far a step moves each parameter, beside the size of its weights."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ...checksums.summaries import norms_from, pack_codes
from ...core import Instrument, Step
from ...device.readback import then
from ...device.tensors import local
from ...events import ParameterRow, StepEvent
from ...log import warn
from ...projections.change import Change, is_projected
from ...projections.definition import ERROR
from ..budget.thinning import Budget
from .manual_optimizers import ManualOptimizer
from .own_shards import OwnShards
from .pieces import Pieces
from .sketches import Sketches

EVERY = "TRACKER_UPDATE_EVERY"
MAX_PARAMETERS = 4096  # at one step, which bounds the memory; more take turns

Pairs = dict[int, Any]  # by position: the norms of the update and of the weights, or None


class _Before(NamedTuple):
    event: StepEvent
    rows: Any
    positions: list[int]
    owners: list[int]  # the position of each tensor
    change: Change


class UpdateNorms(Instrument):
    """The weights are read once before the optimizer steps, and once after."""

    name = "update_norms"

    def attach(self) -> None:
        self._budget, self._shards = self.probe.instrument(Budget), self.probe.instrument(OwnShards)
        self._asked = 0  # by the user
        self._before: _Before | None = None
        self._found: tuple[StepEvent | None, Any] = None, {}
        self._whole: tuple[Any, bool] = None, False  # rows, and `_are_whole` of them
        self._measured_at: dict[int, int] = {}  # by an optimizer's first position

    def on_rank(self) -> None:
        self._measured_at = {}
        text = os.environ.get(EVERY, "").strip()
        if text.isdecimal() and int(text):
            self._asked = int(text)
        elif text and self.probe.log.rank == 0:
            warn(f"{EVERY} is {text!r}, but must be a number of steps. The default is used.")

    def before_update(self, step: Step) -> None:
        self._before = None
        if not step.held or not self._is_due(step):
            return
        # Such a ZeroRedundancyOptimizer has made its update within the backward pass.
        if getattr(step.optimizer, "_overlap_with_ddp", False):
            return
        if positions := self._shards.trained(step):
            turns = -(-len(positions) // MAX_PARAMETERS)
            turn = step.number // self._every(step) % turns
            positions = positions[turn * MAX_PARAMETERS : (turn + 1) * MAX_PARAMETERS]
            owners, tensors, _ = self._weights(step, positions)
            change = Change(tensors, step.number)
            self._before = _Before(step.event, step.rows, positions, owners, change)

    def read_gradients(self, step: Step) -> None:
        if isinstance(step.optimizer, ManualOptimizer):  # nothing announces its update
            self.before_update(step)

    def _every(self, step: Step) -> int:
        """A long run can do with fewer: its map has no room for more."""
        usual = 8 if step.number < 256 else 16 if step.number < 512 else 32
        if (measured := self._budget.measures_stride) > 1:  # a time budget is for checksums first
            usual = 32 * measured
        return (self._asked or usual) * self._budget.norms_stride

    def _is_due(self, step: Step) -> bool:
        """Counted for each optimizer, or one that takes every other step might never be."""
        if step.is_written or not self._budget.measures(step):
            return False
        every, last = self._every(step), self._measured_at.get(step.held[0], 0)
        is_due = not last or step.number // every != last // every or last == step.number
        return is_due or self.probe.instrument(Sketches).is_due(step.number)

    def _weights(self, step: Step, positions: list[int]) -> tuple[list[int], list[Any], list[int]]:
        """The position of each tensor, the tensors, and the positions that have no values here."""
        rows, is_unsettled = step.rows, getattr(step.optimizer, "unsettled", None)
        if step.plain and not is_unsettled and self._are_whole(rows):
            return positions, [step.parameters[at] for at in positions], []
        has_pieces = any(rows[at].whole_shape is not None for at in positions)
        pieces = self.probe.instrument(Pieces).of(step) if has_pieces else {}
        owners, tensors = [], []
        for at in positions:
            row = rows[at]
            if row.whole_shape is None:
                own = [step.parameters[at] if step.plain else local(step.parameters[at])]
            else:
                own = [piece.within(piece.buffer()) for piece in pieces.get(at, ())]
            is_late = is_unsettled and row.master_dtype is None and row.partition is None
            if all(map(is_projected, own)) and not (_is_partial(row) or is_late):
                owners += [at] * len(own)
                tensors += own
        return owners, tensors, self._shards.empty(step, pieces) if has_pieces else []

    def _are_whole(self, rows: Sequence[ParameterRow]) -> bool:
        if rows is not self._whole[0]:
            self._whole = (
                rows,
                not any(row.whole_shape is not None or _is_partial(row) for row in rows),
            )
        return self._whole[1]

    def after_update(self, step: Step) -> None:
        before, self._before, event = self._before, None, step.event
        if (
            before is None
            or before.event is not event
            or (before.rows is not step.rows and before.rows != step.rows)
        ):
            return
        self._measured_at[step.held[0]] = step.number
        owners, tensors, empty = self._weights(step, before.positions)
        norms = before.change.norms(tensors) if owners == before.owners else {}
        earlier = self._found[1] if self._found[0] is event else {}
        found = then(partial(_by_position, owners, empty), norms, earlier)
        self._found = event, found
        event.update_norms = then(partial(_packed, len(step.rows), 0), found)
        event.weight_norms = then(partial(_packed, len(step.rows), 1), found)
        event.update_error = ERROR


def _is_partial(row: ParameterRow) -> bool:
    return bool(row.mesh) and any(axis.placement == "partial" for axis in row.mesh)


def _by_position(owners: list[int], empty: list[int], norms: Pairs, earlier: Pairs) -> Pairs:
    found: Pairs = dict.fromkeys(empty, (0.0, 0.0))
    for place, pair in norms.items():
        at = owners[place]
        found[at] = tuple(map(math.hypot, found[at], pair)) if at in found else pair
    # The norms of two optimizers' updates of one parameter do not tell that of their sum.
    return earlier | found | dict.fromkeys(earlier.keys() & found.keys())


def _packed(count: int, which: int, pairs: Pairs) -> str:
    return pack_codes(count, [norms_from({at: pair[which] for at, pair in pairs.items() if pair})])
