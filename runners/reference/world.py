"""The ranks of this job, and the device of each."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


@contextmanager
def joined(rendezvous: str | None = None) -> Iterator[torch.device]:
    """Join the launcher's ranks, if there are any: on CUDA where each can have a GPU of its own."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", ranks)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" not in os.environ or dist.is_initialized():
        yield device
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rendezvous, rank=int(os.environ["RANK"]), world_size=ranks)
    yield device
    # Not after a failure, when the other ranks would never come.
    dist.barrier()
    dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def from_every_rank(value: Value) -> list[Value]:
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values
