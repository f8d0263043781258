"""Two pipeline stages, each split over half of the ranks by tensor parallelism."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ..models import Transformer
from ..recipe import Unworkable
from .pipeline import split_stages
from .share import Share
from .tensor import split_layers


def split_both(model: Transformer, device: torch.device) -> Share:
    ranks = dist.get_world_size()
    if ranks % 2:
        raise Unworkable("two stages need an even number of ranks.")
    mesh = init_device_mesh(device.type, (2, ranks // 2), mesh_dim_names=("pp", "tp"))
    split_layers(model, device, mesh["tp"])
    return split_stages(model, device, mesh)
