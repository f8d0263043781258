"""FSDP2: every rank holds a slice of each parameter and reads a part of each batch."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ..models import Transformer
from .share import Share, through


def shard(model: Transformer, device: torch.device) -> Share:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("dp",))
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh)
    return Share(model, through(model), dist.get_rank(), dist.get_world_size())
