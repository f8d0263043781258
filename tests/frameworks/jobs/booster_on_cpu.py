"""Lets ColossalAI's booster run on gloo and a CPU. Import it before launching."""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
from colossalai.accelerator import CpuAccelerator, set_accelerator
from colossalai.nn.optimizer import cpu_adam
from colossalai.zero.gemini.chunk import Chunk, ChunkManager


def _nothing(*args, **kwargs):
    pass


class Cpu(CpuAccelerator):
    """ColossalAI's own refuses these calls, which its scaler, layers, pipeline and ZeRO make."""

    synchronize = _nothing

    def device_count(self):
        return 1

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def manual_seed(self, seed):
        torch.manual_seed(seed)

    def Stream(self, *args, **kwargs):
        return SimpleNamespace(wait_stream=_nothing, synchronize=_nothing)

    current_stream = Stream

    def stream(self, stream):
        return contextlib.nullcontext()


set_accelerator(ACCELERATOR := Cpu())
# It also makes these calls, which a torch without CUDA cannot answer.
dist.is_hccl_available = lambda: False
torch.cuda.set_device = torch.Tensor.record_stream = _nothing


class AdamKernel:
    """Stands in for its C++ kernel, which needs CUDA's headers, with its own torch version."""

    def __init__(self, lr, beta1, beta2, eps, decay, is_adamw):
        self.is_adamw = is_adamw

    def step(self, count, lr, beta1, beta2, eps, decay, _, weights, gradient, mean, square, scale):
        gradient = gradient.float() / (scale if scale > 0 else 1)
        settings = lr, beta1, beta2, eps, decay, 1 - beta1**count, 1 - beta2**count, self.is_adamw
        cpu_adam.CPUAdam.torch_adam_update(None, weights, gradient, mean, square, *settings)


def allow_zero():
    """ZeRO and Gemini insist on a GPU, and Gemini takes any chunk on a CPU for an offloaded one."""
    close = Chunk.close_chunk

    def close_on_device(chunk):
        close(chunk)
        chunk.cuda_shard, chunk.cpu_shard = chunk.cpu_shard, None

    ACCELERATOR._name = "cuda"
    Chunk.close_chunk, ChunkManager.move_chunk = close_on_device, _nothing
    cpu_adam.CPUAdamLoader.load = lambda _: SimpleNamespace(CPUAdamOptimizer=AdamKernel)
