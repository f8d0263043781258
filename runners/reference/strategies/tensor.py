"""Megatron's tensor parallelism on DTensors: ranks split each block's heads and hidden units."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from ..models import HEADS, Transformer
from ..recipe import Unworkable
from .share import Share, through


def split_layers(model: Transformer, device: torch.device, mesh: DeviceMesh | None = None) -> Share:
    if mesh is None:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("tp",))
    if HEADS % mesh.size():
        raise Unworkable(f"{HEADS} heads cannot be split evenly over {mesh.size()} ranks.")
    plan: dict[str, ParallelStyle] = {
        **{name: ColwiseParallel() for name in ("query", "key", "value", "up")},
        **{name: RowwiseParallel() for name in ("mix", "down")},
    }
    for block in model.blocks.values():
        parallelize_module(block, mesh, plan)
    return Share(model, through(model))
