"""Every rank holds the model and reads a part of each batch."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..models import Transformer
from .share import Share, through


def replicate(
    model: Transformer, device: torch.device, group: dist.ProcessGroup | None = None
) -> Share:
    devices = [device] if device.type == "cuda" else None
    wrapped = DistributedDataParallel(model, devices, process_group=group)
    return Share(model, through(wrapped), dist.get_rank(group), dist.get_world_size(group))
