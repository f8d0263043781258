"""One adapter for each framework that torch's own hooks do not show whole."""

from __future__ import annotations

from .adapter import Adapter
from .colossalai import ColossalAI
from .colossalai_legacy import ColossalAILegacy
from .deepspeed import DeepSpeed
from .fsdp import Fsdp
from .huggingface import Accelerate, Transformers
from .inference_engines import Sglang, Vllm
from .lightning import Lightning
from .megatron import Megatron
from .ray import Ray
from .rpc import Rpc
from .torchtitan import TorchTitan
from .watched import Watched

ADAPTERS: tuple[type[Adapter], ...] = (
    ColossalAI,
    ColossalAILegacy,
    DeepSpeed,
    Fsdp,
    Megatron,
    Rpc,
    TorchTitan,
    Watched,
    Lightning,
    Transformers,
    Accelerate,
    Ray,
    Vllm,
    Sglang,
)
