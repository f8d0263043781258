"""Records the norm of each parameter's gradient, as it was before clipping."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import chain, repeat
from operator import is_not
from typing import Any

from ...checksums.definition import Measures
from ...checksums.summaries import Norms, norms_from, pack_codes
from ...core import Instrument, Step
from ...device.readback import fetch_number, then
from ...events import StepEvent
from ...models.optimizers import Engine, parameters_of
from ...models.placement import Placements
from ..budget.thinning import Budget
from .clipping import Clip, Clipping, clip_factor
from .gradients import Gradients
from .manual_optimizers import ManualOptimizer
from .own_shards import OwnShards
from .pieces import Pieces

Parts = list[Norms]  # a later one replaces an earlier one

SPIKE, MEMORY = 3, 16  # times the usual norm, which is that of about so many steps
OFFLOADED_EVERY = 8  # steps: the host reads gradients far more slowly than a GPU


class GradientNorms(Instrument):
    name = "gradient_norms"

    def attach(self) -> None:
        instrument = self.probe.instrument
        self._budget, self._shards = instrument(Budget), instrument(OwnShards)
        self._gradients, self._clipping = instrument(Gradients), instrument(Clipping)
        self._event: StepEvent | None = None  # that `_read` is for
        self._read: list[Any] = []  # `Parts` of the optimizer that is stepping, or `Late`s of them
        self._earlier: Any = []  # of those before it in the step
        self._is_unclipped = False  # the read norms have had a clipping undone, or preceded any
        self._pieces: dict[int, Any] | None = None  # for the length of an engine's step
        self._usual = 0.0
        self._counted: dict[int, tuple[Any, array[int]]] = {}  # by optimizer: a key, and positions

    def on_rank(self) -> None:
        self._usual = 0.0

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        self._counted = {}

    def read_gradients(self, step: Step) -> None:
        self._event, self._read, self._pieces = step.event, [], None
        if not step.updates:
            self._earlier, self._is_unclipped = [], False
        if not (positions := self._shards.trained(step)):
            return
        if step.gradients is not None:
            self._read_whole(step, step.gradients, positions)
        elif step.applied and self._budget.measures(step):
            self._pieces = self.probe.instrument(Pieces).of(step)
            self._read.append(_zeros(self._shards.empty(step, self._pieces)))

    def _read_whole(self, step: Step, gradients: list[Any], positions: list[int]) -> None:
        if (norms := self._gradients.norms_of(step)) is None:
            return
        # These are read as the pass ends: the script has yet to clip them, or to average them.
        by_hand = isinstance(step.optimizer, ManualOptimizer)
        present = self._present(step, gradients, positions, by_hand)
        if not step.plain:
            self._read.append(_zeros(self._shards.empty(step)))
        found = then(partial(_unscaled, present), norms, _scale(step.gradient_scale))
        clips = [] if by_hand else self._clipping.clips(step)
        self._is_unclipped |= by_hand or bool(clips)
        if clips:
            covered = [self._shards.positions_of(step, clip.parameters) for clip in clips]
            undo = partial(_before_clips, clips, covered)
            found = then(undo, found, norms, *(clip.norm for clip in clips))
        self._read.append(found)

    def _present(
        self, step: Step, gradients: list[Any], positions: list[int], by_hand: bool
    ) -> array[int]:
        """Those whose gradient's norm says something. They are seldom other than last time."""
        placements = () if step.plain else [getattr(one, "placements", ()) for one in gradients]
        key = positions, bytes(map(is_not, gradients, repeat(None))), placements, by_hand
        known = self._counted.get(step.optimizer_number)
        if known is None or known[0] != key:
            if by_hand and self.probe.log.world_size > 1:
                positions = [at for at in positions if step.rows[at].ddp is not None]
            present = [at for at in positions if gradients[at] is not None]
            if not step.plain:
                present = [
                    at for at in present if _is_laid_out_as(step.parameters[at], placements[at])
                ]
            known = self._counted[step.optimizer_number] = key, array("q", present)
        return known[1]

    def before_inner_step(self, step: Step, optimizer: Any, options: dict[str, Any]) -> None:
        if not self._pieces:
            return
        engine: Engine = step.optimizer
        stepping = set(map(id, parameters_of(optimizer)))
        parts = [
            (position, values)
            for position in self._shards.trained(step)
            for piece in self._pieces.get(position, ())
            if id(piece.held) in stepping
            and (values := piece.within(engine.gradient_of(piece.held))) is not None
        ]
        if not parts:
            return
        positions, tensors = zip(*parts)
        is_offloaded = tensors[0].is_cpu and not step.parameters[positions[0]].is_cpu
        if not is_offloaded or step.number % OFFLOADED_EVERY == 0:
            scale = _scale(getattr(optimizer, "grad_scale", engine.gradient_scale(options)))
            with self._budget.timing():
                measures = step.backend.measure(list(tensors), True)
            self._read.append(then(partial(_of_pieces, positions), measures, scale))

    def after_update(self, step: Step) -> None:
        read, self._read, self._pieces, event = self._read, [], None, step.event
        if not read or event is not self._event:
            return
        found = then(_merged, *read) if len(read) > 1 else read[0]
        max_norm = step.optimizer.max_norm() if isinstance(step.optimizer, Engine) else None
        if max_norm is not None and event.clipped:
            found = then(_before_clip, found, then(clip_factor, event.grad_norm, max_norm))
        elif event.clipped and not self._is_unclipped:
            event.after_clipping = True
        if event.clipped and event.after_clipping is not True:
            event.after_clipping = then(_is_spoiled, found, event.after_clipping)
        self._earlier = found = then(_merged, self._earlier, found) if step.updates else found
        is_due = step.number % self._budget.norms_stride == 0
        event.grad_norms = then(
            partial(self._packed, len(step.rows), is_due), found, event.grad_norm
        )

    def _packed(self, count: int, is_due: bool, parts: Parts, total: float | None) -> str | None:
        """A budget leaves out no spike. After clipping, all ranks have the same `total`."""
        total = math.hypot(*_values(parts)) if total is None else total
        usual = self._usual
        is_spike = usual > 0 and not total <= SPIKE * usual
        if not math.isfinite(total):  # only the first of these is news
            self._usual = 0.0
        else:
            self._usual = usual + (min(total, SPIKE * usual) - usual) / MEMORY if usual else total
        is_wanted = (is_due or is_spike) and any(part.positions for part in parts)
        return pack_codes(count, parts) if is_wanted else None


def _values(parts: Parts) -> list[float]:
    return list(dict(chain.from_iterable(map(Norms.each, parts))).values())


def _is_spoiled(parts: Parts, earlier: bool) -> bool:
    """A clipping by a norm that is not finite cannot be undone."""
    if math.isfinite(sum(sum(part.values) / part.divisor for part in parts)):
        return earlier
    return earlier or not math.isfinite(sum(_values(parts)))


def _is_laid_out_as(parameter: Any, placements: Any) -> bool:
    """The norm of a partial sum, for one, says nothing of the whole's."""
    is_alike = placements == getattr(parameter, "placements", ())
    return is_alike and not any(how.is_partial() for how in placements)


def _scale(scale: Any) -> Any:
    return 1.0 if scale is None else fetch_number(scale)


def _zeros(positions: list[int]) -> Parts:
    return [norms_from(dict.fromkeys(positions, 0.0))] if positions else []


def _unscaled(positions: array[int], norms: array[float], scale: float) -> Parts:
    return [Norms(positions, norms, scale)] if scale else []


def _of_pieces(positions: Sequence[int], measures: Measures, scale: float) -> Parts:
    found: dict[int, float] = {}
    for at, norm in zip(positions, measures.norms):
        found[at] = math.hypot(found.get(at, 0.0), norm)
    return [norms_from(found, scale)] if scale else []


def _merged(*parts: Parts) -> Parts:
    return list(chain(*parts))


def _before_clips(
    clips: list[Clip], covered: list[list[int]], found: Parts, now: array[float], *totals: float
) -> Parts:
    measured: list[list[int]] = []
    for clip, positions, total in zip(clips, covered, totals):
        if positions in measured:  # that factor includes this one
            continue
        if any(set(positions).intersection(earlier) for earlier in measured):
            found = []
        if not clip.is_partial:
            factor = clip_factor(total, clip.max_norm)
        elif len(positions) < len(clip.parameters):
            factor = math.nan
        else:  # only the other ranks know the whole norm, but this one's share shrank as much
            factor = math.hypot(*map(now.__getitem__, positions)) / total if total else 1.0
            measured.append(positions)
        if factor != 1:
            found = [own for part in found for own in _before_clip_of(part, positions, factor)]
    return found


def _before_clip_of(norms: Norms, clipped: list[int], factor: float) -> Parts:
    if norms.positions.tolist() == clipped:
        return _before_clip([norms], factor)
    inside = set(clipped).intersection(norms.positions)
    outside = set(norms.positions).difference(inside)
    return [norms.at(outside), *_before_clip([norms.at(inside)], factor)]


def _before_clip(parts: Parts, factor: float) -> Parts:
    """An infinite norm makes the factor 0, which leaves only the culprits. A NaN spreads."""
    if factor > 0:
        return [own._replace(divisor=own.divisor * factor) for own in parts if own.divisor * factor]
    return [own.at(at for at, norm in own.each() if not math.isfinite(norm)) for own in parts]
