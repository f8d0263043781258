"""Sends the calls that ColossalAI's legacy API makes to CUDA and NCCL to the CPU and gloo."""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as dist

_init_process_group, _new_group = dist.init_process_group, dist.new_group
_type, _generator = torch.Tensor.type, torch.default_generator


def _as_if_on_cuda(tensor, *args, **kwargs):
    found = _type(tensor, *args, **kwargs)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


# It also puts an IPv4 address in brackets, which Python no longer accepts.
dist.init_process_group = lambda **_: _init_process_group("gloo")
dist.new_group = lambda ranks=None, **_: _new_group(ranks, backend="gloo")
torch.Tensor.type = _as_if_on_cuda
torch.cuda.FloatTensor, torch.cuda.IntTensor = torch.FloatTensor, torch.IntTensor
torch.cuda.current_device = lambda: torch.device("cpu")
torch.cuda.synchronize = lambda: None
torch.cuda.get_rng_state, torch.cuda.set_rng_state = _generator.get_state, _generator.set_state
torch.cuda.manual_seed = _generator.manual_seed
torch.cuda.Stream = torch.cuda.current_stream = lambda: SimpleNamespace(wait_stream=lambda _: None)
torch.cuda.stream = contextlib.nullcontext
