"""Ways to share the training of a whole model among ranks. Each changes the model in place."""

import importlib

import torch
import torch.distributed as dist

from .. import world
from ..models import Transformer
from ..recipe import Unworkable
from .share import Share, through

# The module and function of each. They load on demand, as torch's own are slow to import.
_PARALLEL = {
    "ddp": ("ddp", "replicate"),
    "fsdp": ("fsdp", "shard"),
    "tp": ("tensor", "split_layers"),
    "pp": ("pipeline", "split_stages"),
    "tp-pp": ("tensor_pipeline", "split_both"),
    "row": ("by_hand", "rows"),
    "column": ("by_hand", "columns"),
    "row-ddp": ("by_hand", "replicated_rows"),
    "column-ddp": ("by_hand", "replicated_columns"),
}
STRATEGIES = ("single", *_PARALLEL)


def split(strategy: str, model: Transformer, device: torch.device) -> Share:
    if strategy == "single":
        if world.size() > 1:
            raise Unworkable(f"{world.size()} ranks need a --strategy other than single.")
        return Share(model, through(model))
    if not dist.is_initialized():
        raise Unworkable(f"--strategy {strategy} needs ranks: use torchrun, or --workers.")
    module, function = _PARALLEL[strategy]
    share: Share = getattr(importlib.import_module(f".{module}", __name__), function)(model, device)
    return share
