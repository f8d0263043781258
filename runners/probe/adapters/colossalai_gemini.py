"""ColossalAI's Gemini, which packs parameters into chunks and gives each rank a shard of each.

Between passes a parameter has no values, and during one, calling any of its methods gathers its
chunk. So only the chunks are read.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from ..models.pieces import Piece
from ..models.placement import Axis, FlatSlices, Placements
from .adapter import ranks_of
from .colossalai_optimizers import WrapperEngine


def declare_chunks(model: Any, placements: Placements) -> None:
    extra = ranks_of(model.extra_dp_group) if model.extra_dp_group is not None else []
    replicas, sharing = Axis("extra_dp", extra, data_parallel=True), ranks_of(model.zero_group)
    for parameter in model.fp16_params:
        chunk = model.chunk_manager.get_chunk(parameter)
        # The half-precision chunk also holds the gradients, and lags while it is offloaded.
        weights = chunk.paired_chunk or chunk
        read = partial(_read, weakref.ref(weights), *_span(chunk, parameter))
        placements.declare_flat(parameter, FlatSlices(read))
        master = weights.dtype if weights is not chunk else None
        ranks = () if chunk.keep_gathered else sharing
        placements.declare_pieces(parameter, parameter.shape, ranks, master)
        how = "replicate" if chunk.keep_gathered else "shard:0"
        placements.declare(parameter, replicas, Axis("dp", sharing, how, data_parallel=True))


def _span(chunk: Any, parameter: Any) -> tuple[int, int]:
    """Where in the whole chunk this rank's values of it begin and end."""
    info = chunk.tensors_info[parameter]
    if chunk.keep_gathered:
        return info.offset, info.end
    begin, end = (
        min(max(at, chunk.shard_begin), chunk.shard_end) for at in (info.offset, info.end)
    )
    return begin, end


def _values(chunk: Any, begin: int, end: int) -> Any:
    first = 0 if chunk.is_gathered else chunk.shard_begin
    return chunk.payload[begin - first : end - first]


def _read(chunk: weakref.ref[Any], begin: int, end: int, parameter: Any) -> list[Any]:
    return [_values(chunk(), begin, end)]


class GeminiEngine(WrapperEngine):
    """Its optimizer holds stand-ins, which point into the chunks only during a step."""

    def trained(self) -> list[list[Any]]:
        real = self.owner.id_to_real_params
        groups = self.owner.param_groups_backup
        return [[real[number] for number in group["params"]] for group in groups]

    def gradients(self, parameters: list[Any]) -> None:
        return None

    def gradient_scale(self, options: dict[str, Any]) -> Any:
        scale = options.get("div_scale", -1)
        return scale if scale > 0 else None

    def pieces(self) -> list[Piece]:
        owner, pieces = self.owner, []
        for number, held in owner.id_to_fake_params.items():
            parameter, chunk = owner.id_to_real_params[number], owner.param_to_chunk16[held]
            begin, end = _span(chunk, parameter)
            values = _values(chunk.paired_chunk or chunk, begin, end)
            start = begin - chunk.tensors_info[parameter].offset
            pieces.append(Piece(parameter, start, end - begin, held, storage=values))
        return pieces
