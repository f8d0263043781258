"""Records the norm of each parameter's gradient, as it was before clipping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...checksums.definition import Measures
from ...core import Instrument, Step
from ...device.readback import fetch_number, then
from ...events import StepEvent
from ...models.optimizers import Engine, parameters_of
from ...norm_codes import pack_norms
from ..budget.thinning import Budget
from .clipping import Clip, Clipping, clip_factor
from .gradients import Gradients
from .manual_optimizers import ManualOptimizer
from .own_shards import OwnShards
from .pieces import Pieces

Norms = dict[int, float]  # by position

SPIKE, MEMORY = 3, 16  # times the usual norm, which is that of about so many steps
OFFLOADED_EVERY = 8  # steps: the host reads gradients far more slowly than a GPU


class GradientNorms(Instrument):
    name = "gradient_norms"

    def attach(self) -> None:
        instrument = self.probe.instrument
        self._budget, self._shards = instrument(Budget), instrument(OwnShards)
        self._gradients, self._clipping = instrument(Gradients), instrument(Clipping)
        self._event: StepEvent | None = None  # that `_read` is for
        self._read: list[Any] = []  # `Norms` of the optimizer that is stepping, or `Late`s of them
        self._earlier: Any = {}  # of those before it in the step
        self._is_unclipped = False  # the read norms have had a clipping undone, or preceded any
        self._pieces: dict[int, Any] | None = None  # for the length of an engine's step
        self._usual = 0.0

    def on_rank(self) -> None:
        self._usual = 0.0

    def read_gradients(self, step: Step) -> None:
        self._event, self._read, self._pieces = step.event, [], None
        if not step.updates:
            self._earlier, self._is_unclipped = {}, False
        if not (positions := self._shards.trained(step)):
            return
        if step.gradients is not None:
            self._read_whole(step, step.gradients, positions)
        elif step.applied and self._budget.measures(step):
            self._pieces = self.probe.instrument(Pieces).of(step)
            self._read.append(dict.fromkeys(self._shards.empty(step, self._pieces), 0.0))

    def _read_whole(self, step: Step, gradients: list[Any], positions: list[int]) -> None:
        if (norms := self._gradients.norms_of(step)) is None:
            return
        # These are read as the pass ends: the script has yet to clip them, or to average them.
        if by_hand := isinstance(step.optimizer, ManualOptimizer):
            is_alone = self.probe.log.world_size == 1
            positions = [at for at in positions if is_alone or step.rows[at].ddp is not None]
        present = [at for at in positions if gradients[at] is not None]
        if not step.plain:
            present = [at for at in present if _is_laid_out_as(step.parameters[at], gradients[at])]
            self._read.append(dict.fromkeys(self._shards.empty(step), 0.0))
        found = then(partial(_unscaled, present), norms, _scale(step.gradient_scale))
        clips = [] if by_hand else self._clipping.clips(step)
        self._is_unclipped |= by_hand or bool(clips)
        if clips:
            places = self._shards.positions_by_id(step)
            covered = [[at for key in c.parameters for at in places.get(key, ())] for c in clips]
            undo = partial(_before_clips, clips, covered)
            found = then(undo, found, norms, *(clip.norm for clip in clips))
        self._read.append(found)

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

    def _packed(self, count: int, is_due: bool, norms: Norms, total: float | None) -> str | None:
        """A budget leaves out no spike. After clipping, all ranks have the same `total`."""
        total = math.hypot(*norms.values()) if total is None else total
        usual = self._usual
        is_spike = usual > 0 and not total <= SPIKE * usual
        if not math.isfinite(total):  # only the first of these is news
            self._usual = 0.0
        else:
            self._usual = usual + (min(total, SPIKE * usual) - usual) / MEMORY if usual else total
        is_wanted = norms and (is_due or is_spike)
        return pack_norms(list(map(norms.get, range(count)))) if is_wanted else None


def _is_spoiled(norms: Norms, earlier: bool) -> bool:
    """A clipping by a norm that is not finite cannot be undone."""
    return earlier or not math.isfinite(sum(norms.values()))


def _is_laid_out_as(parameter: Any, gradient: Any) -> bool:
    """The norm of a partial sum, for one, says nothing of the whole's."""
    placements = getattr(gradient, "placements", ())
    is_alike = placements == getattr(parameter, "placements", ())
    return is_alike and not any(how.is_partial() for how in placements)


def _scale(scale: Any) -> Any:
    return 1.0 if scale is None else fetch_number(scale)


def _unscaled(positions: list[int], norms: Sequence[float], scale: float) -> Norms:
    return {at: norms[at] / scale for at in positions} if scale else {}


def _of_pieces(positions: Sequence[int], measures: Measures, scale: float) -> Norms:
    found: Norms = {}
    for at, norm in zip(positions, measures.norms if scale else ()):
        found[at] = math.hypot(found.get(at, 0.0), norm / scale)
    return found


def _merged(*parts: Norms) -> Norms:
    return {at: norm for part in parts for at, norm in part.items()}


def _before_clips(
    clips: list[Clip], covered: list[list[int]], found: Norms, now: Sequence[float], *totals: float
) -> Norms:
    found = dict(found)
    measured: list[list[int]] = []
    for clip, positions, total in zip(clips, covered, totals):
        if positions in measured:  # that factor includes this one
            continue
        if any(set(positions).intersection(earlier) for earlier in measured):
            found = {}
        if not clip.is_partial:
            factor = clip_factor(total, clip.max_norm)
        elif len(positions) < len(clip.parameters):
            factor = math.nan
        else:  # only the other ranks know the whole norm, but this one's share shrank as much
            factor = math.hypot(*(now[at] for at in positions)) / total if total else 1.0
            measured.append(positions)
        if factor != 1:
            found.update(
                _before_clip({at: found.pop(at) for at in positions if at in found}, factor)
            )
    return found


def _before_clip(norms: Norms, factor: float) -> Norms:
    """An infinite norm makes the factor 0, which leaves only the culprits. A NaN spreads."""
    if factor > 0:
        return {at: norm / factor for at, norm in norms.items()}
    return {at: norm for at, norm in norms.items() if not math.isfinite(norm)}
