"""torch's first FSDP, which keeps each unit's parameters in one flat tensor."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..instruments.training.clipping import Clipping
from ..instruments.training.pieces import Pieces
from ..models.pieces import Piece
from ..models.placement import Axis, FlatSlices, Placements
from ..models.registry import WRAPPER_NAMES
from .adapter import Adapter, ranks_of


class Fsdp(Adapter):
    name = "fsdp1"
    modules = ("torch.distributed.fsdp.fully_sharded_data_parallel",)

    def hook(self, module: Any) -> None:
        self._kind = module.FullyShardedDataParallel
        self._units: weakref.WeakSet[Any] = weakref.WeakSet()
        self.probe.instrument(Pieces).sources.append(self._pieces)
        self.probe.wrap(self, self._kind, "clip_grad_norm_", after=self._clipped)

    def _clipped(self, norm: Any, unit: Any, max_norm: Any, norm_type: Any = 2) -> None:
        clipping = self.probe.instrument(Clipping)
        # Where nothing is sharded, it hands over to torch's own function.
        if any(handle.uses_sharded_strategy for handle in unit._all_handles):
            clipping.note(unit.parameters(), max_norm, norm)
        if norm_type == 2:
            clipping.take(norm)

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        for unit in modules:
            if isinstance(unit, self._kind) and vars(unit).get("_handle") is not None:
                self._units.add(unit)
                _declare(unit, placements)

    def _pieces(self) -> Iterator[Piece]:
        for handle in (unit._handle for unit in self._units):
            flat = handle.flat_param
            for place, (name, info) in enumerate(zip(_names(flat), flat._shard_param_infos)):
                if not info.in_shard:
                    continue
                start, size, at = (
                    info.intra_param_start_idx,
                    info.numel_in_shard,
                    info.offset_in_shard,
                )
                if handle._use_orig_params:
                    own = flat._params[place]
                    yield Piece(own, start, size, own, 0, flat._local_shard[at : at + size])
                else:
                    yield Piece(flat, start, size, flat, at, flat._local_shard, name)


def _declare(unit: Any, placements: Placements) -> None:
    handle, flat = unit._handle, unit._handle.flat_param
    placement = "shard:0" if handle.uses_sharded_strategy else "replicate"
    axes = [Axis("dp", ranks_of(unit.process_group), placement, True)]
    if (replicas := vars(unit).get("_inter_node_pg")) is not None:
        axes.append(Axis("dp_replicate", ranks_of(replicas), "replicate", True))
    ranks = axes[0].ranks if handle.uses_sharded_strategy else ()
    if handle._use_orig_params:
        for parameter, shape in zip(flat._params, flat._shapes):
            placements.declare(parameter, *axes)
            placements.declare_pieces(parameter, shape, ranks)
            placements.declare_flat(parameter, is_sliced=bool(handle.uses_sharded_strategy))
        return
    spans = [(i.offset_in_shard or 0, i.numel_in_shard or 0) for i in flat._shard_param_infos]
    placements.declare(flat, *axes)
    placements.declare_pieces(flat, flat.shape, ranks)
    shapes = [list(shape) for shape in flat._shapes]
    placements.declare_flat(flat, FlatSlices(partial(_slices, spans), _names(flat), shapes))


def _names(flat: Any) -> list[str]:
    return [".".join(n for n in fqn.split(".") if n not in WRAPPER_NAMES) for fqn in flat._fqns]


def _slices(spans: list[tuple[int, int]], flat: Any) -> list[Any]:
    values, gradient = flat._local_shard.detach(), flat.grad
    slices = [values[start : start + size] for start, size in spans]
    if gradient is not None and (gradient.shape, gradient.dtype) == (values.shape, values.dtype):
        for piece, (start, size) in zip(slices, spans):
            piece.grad = gradient.detach()[start : start + size]
    return slices
