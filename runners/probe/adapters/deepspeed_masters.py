"""Where each of DeepSpeed's optimizers keeps the master weights of each parameter."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Callable, NamedTuple

from ..models.pieces import Piece, pieces_in


class Masters(NamedTuple):
    """Those of some parameters."""

    parameters: list[Any]
    pieces: Iterator[Piece]
    dtype: Any  # None while they are swapped out to a disk
    group: Any = None  # the process group that partitions them


def is_known(optimizer: Any) -> bool:
    """By its exact class: ZenFlow, Reflow and SuperOffload go on updating after their step."""
    return type(optimizer).__name__ in _READERS


def masters_of(optimizer: Any) -> Iterator[Masters]:
    return _READERS[type(optimizer).__name__](optimizer) if is_known(optimizer) else iter(())


def slice_of(parameter: Any) -> tuple[int, int]:
    """Under ZeRO 3: the start and size of this rank's, without its padding."""
    size = parameter.ds_tensor.ds_numel
    start = _rank_in(parameter.ds_process_group) * size
    return start, max(0, min(size, parameter.ds_numel - start))


def _rank_in(group: Any) -> int:
    return int(sys.modules["torch.distributed"].get_rank(group))


def _flat(parameters: list[Any], master: Any, group: Any = None, offsets: Any = None) -> Masters:
    sizes = [parameter.numel() for parameter in parameters]
    spans = zip(parameters, offsets or accumulate(sizes, initial=0), sizes)
    first = 0 if group is None else _rank_in(group) * master.numel()
    return Masters(parameters, pieces_in(master, first, spans), master.dtype, group)


def _unfused(optimizer: Any) -> Iterator[Masters]:
    for parameters, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups):
        for parameter, master in zip(parameters, masters):
            yield _flat([parameter], master)


def _fused(optimizer: Any) -> Iterator[Masters]:
    return map(_flat, optimizer.fp16_groups, optimizer.fp32_groups_flat)


def _bfloat16(optimizer: Any) -> Iterator[Masters]:
    masters = optimizer.fp32_groups_flat_partition
    return map(_flat, optimizer.bf16_groups, masters, optimizer.real_dp_process_group)


def _stage_1_or_2(optimizer: Any) -> Iterator[Masters]:
    parameters = optimizer.round_robin_bit16_groups
    # Only newer versions pad between parameters.
    offsets = getattr(optimizer, "round_robin_bit16_offsets", [None] * len(parameters))
    masters = optimizer.single_partition_of_fp32_groups
    return map(_flat, parameters, masters, optimizer.real_dp_process_group, offsets)


def _stage_3(optimizer: Any) -> Iterator[Masters]:
    for place, parameters in enumerate(optimizer.fp16_groups):
        master = optimizer.fp32_partitioned_groups_flat[place]
        is_swapped = optimizer._swappable_optimizer_subgroup(place)
        storage = optimizer.fp16_partitioned_groups_flat[place] if is_swapped else None
        dtype = None if is_swapped else master.dtype
        group = parameters[0].ds_process_group
        yield Masters(parameters, _end_to_end(parameters, master, storage), dtype, group)


def _end_to_end(parameters: list[Any], master: Any, storage: Any) -> Iterator[Piece]:
    offsets = accumulate((parameter.ds_tensor.ds_numel for parameter in parameters), initial=0)
    for parameter, at in zip(parameters, offsets):
        yield Piece(parameter, *slice_of(parameter), master, at, storage)


_READERS: dict[str, Callable[[Any], Iterator[Masters]]] = {
    "FP16_UnfusedOptimizer": _unfused,
    "FP16_Optimizer": _fused,
    "BF16_Optimizer": _bfloat16,
    "DeepSpeedZeroOptimizer": _stage_1_or_2,
    "DeepSpeedZeroOptimizer_Stage3": _stage_3,
    "MiCS_Optimizer": _stage_3,
}
