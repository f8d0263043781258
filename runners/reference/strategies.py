"""The kinds of parallelism. Each takes the full model and changes it in place.

torch's FSDP, tensor-parallel and pipelining modules are slow to import, so each loads on demand.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .collectives import Collectives
from .context import ParallelAttention
from .datasets import CONTEXT
from .distributed import world_size
from .experts import Mixture, ParallelExperts
from .manual_tp import ColumnLinear, RowLinear
from .models import HEADS, Block, Transformer
from .part import Criterion, ModelPart, plain_pass
from .pipeline import pp
from .recipe import InvalidRecipe, require


def single(model: Transformer, device: torch.device) -> ModelPart:
    if world_size() > 1:
        raise InvalidRecipe(f"{world_size()} ranks need a --strategy other than single.")
    return ModelPart(model, plain_pass(model))


def ddp(
    model: Transformer, device: torch.device, group: dist.ProcessGroup | None = None
) -> ModelPart:
    devices = [device] if device.type == "cuda" else None
    wrapped = nn.parallel.DistributedDataParallel(model, devices, process_group=group)
    return ModelPart(model, plain_pass(wrapped), dist.get_rank(group), dist.get_world_size(group))


def zero(model: Transformer, device: torch.device) -> ModelPart:
    """DDP, where each rank updates some of the parameters and broadcasts them."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return replace(ddp(model, device), optimizer=ZeroRedundancyOptimizer)


def fsdp(model: Transformer, device: torch.device, mesh: DeviceMesh | None = None) -> ModelPart:
    from torch.distributed.fsdp import fully_shard

    if mesh is None:
        mesh = init_device_mesh(device.type, (world_size(),), mesh_dim_names=("dp",))
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh)
    dp_rank = mesh.mesh.flatten().tolist().index(dist.get_rank())
    return ModelPart(model, plain_pass(model), dp_rank, mesh.size())


def hsdp(model: Transformer, device: torch.device) -> ModelPart:
    """Two replicas, each sharded over half of the ranks."""
    return fsdp(model, device, _halves(device, "replicate", "shard"))


def tp(
    model: Transformer, device: torch.device, mesh: DeviceMesh | None = None, sequence: bool = False
) -> ModelPart:
    """Megatron's layout on DTensors: ranks split each block's heads and hidden units.

    With `sequence`, they split the tokens in between, for the norms and the residual sums.
    """
    from torch.distributed.tensor import Replicate, Shard, parallel

    require(not _mixtures(model), "a --model without experts", "strategy")
    if mesh is None:
        mesh = init_device_mesh(device.type, (world_size(),), mesh_dim_names=("tp",))
    if HEADS % mesh.size():
        raise InvalidRecipe(f"{HEADS} heads cannot be split evenly over {mesh.size()} ranks.")
    between = Shard(1) if sequence else Replicate()
    columns = parallel.ColwiseParallel(input_layouts=between)
    rows = parallel.RowwiseParallel(output_layouts=between)
    plan: dict[str, parallel.ParallelStyle] = {
        **{f"blocks.*.{name}": columns for name in ("query", "key", "value", "up")},
        **{f"blocks.*.{name}": rows for name in ("mix", "down")},
    }
    if sequence:
        plan["blocks.*.*_norm"] = parallel.SequenceParallel()
        plan["embed"] = parallel.PrepareModuleOutput(
            output_layouts=Replicate(), desired_output_layouts=between
        )
        plan[f"blocks.{len(model.blocks) - 1}"] = parallel.PrepareModuleOutput(
            output_layouts=between, desired_output_layouts=Replicate()
        )
    parallel.parallelize_module(model, mesh, plan)
    return ModelPart(model, plain_pass(model))


def cp(model: Transformer, device: torch.device) -> ModelPart:
    """Each rank has a part of every sequence, and DDP averages their gradients."""
    require(model.causal, "--model gpt or moe", "strategy")
    assert model.embed is not None and dist.group.WORLD is not None
    model.embed.first = dist.get_rank() * CONTEXT // world_size()
    for block in model.modules():
        if isinstance(block, Block):
            block.attend = ParallelAttention(Collectives(dist.group.WORLD, -2), model.embed.first)
    averaged, own = ddp(model, device).forward_backward, Collectives(dist.group.WORLD).scatter

    def forward_backward(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor | None:
        return averaged(own(inputs), own(labels), criterion)

    return ModelPart(model, forward_backward)


def ep(model: Transformer, device: torch.device) -> ModelPart:
    """Each rank has a part of the batch and some of the experts. DDP replicates the rest."""
    require(bool(_mixtures(model)), "--model moe", "strategy")
    for mixture in _mixtures(model):
        mixture.experts = ParallelExperts(mixture.experts)
    named = {name: value for name, value in model.named_parameters() if ".experts." in name}
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [*named])
    part, experts = ddp(model, device), list[Tensor](named.values())

    def forward_backward(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor | None:
        loss = part.forward_backward(inputs, labels, criterion)
        # An expert has the sum of the gradients of every rank's loss, where DDP takes the mean.
        for parameter in experts:
            assert parameter.grad is not None
            parameter.grad /= world_size()
        return loss

    return replace(part, forward_backward=forward_backward, experts=experts)


def _mixtures(model: Transformer) -> list[Mixture]:
    return [module for module in model.modules() if isinstance(module, Mixture)]


def fsdp_tp(model: Transformer, device: torch.device) -> ModelPart:
    """Two halves of the batch, each tensor-parallel over half of the ranks."""
    mesh = _halves(device, "dp", "tp")
    tp(model, device, mesh["tp"])
    return fsdp(model, device, mesh["dp"])


def tp_pp(model: Transformer, device: torch.device) -> ModelPart:
    """Two pipeline stages, each tensor-parallel over half of the ranks."""
    mesh = _halves(device, "pp", "tp")
    tp(model, device, mesh["tp"])
    return pp(model, device, mesh)


def _halves(device: torch.device, across: str, within: str) -> DeviceMesh:
    require(world_size() % 2 == 0, "an even number of ranks", "strategy")
    return init_device_mesh(device.type, (2, world_size() // 2), mesh_dim_names=(across, within))


def manual_tp(
    model: Transformer, device: torch.device, layer: type[RowLinear | ColumnLinear], with_ddp: bool
) -> ModelPart:
    """Replaces every linear layer of the blocks by a hand-written parallel one."""
    replicas = 2 if with_ddp and world_size() % 2 == 0 else 1
    shape = (replicas, world_size() // replicas)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
    for block in model.blocks.values():
        for name, dense in list(block.named_children()):
            if isinstance(dense, nn.Linear):
                setattr(block, name, layer(dense, mesh.get_group("tp")))
    if with_ddp:
        return ddp(model, device, mesh.get_group("dp"))
    return ModelPart(model, plain_pass(model))


STRATEGIES: dict[str, Callable[[Transformer, torch.device], ModelPart]] = {
    "single": single,
    "ddp": ddp,
    "zero": zero,
    "fsdp": fsdp,
    "hsdp": hsdp,
    "tp": tp,
    "sp": partial(tp, sequence=True),
    "cp": cp,
    "ep": ep,
    "pp": pp,
    "fsdp-tp": fsdp_tp,
    "tp-pp": tp_pp,
    "row": partial(manual_tp, layer=RowLinear, with_ddp=False),
    "column": partial(manual_tp, layer=ColumnLinear, with_ddp=False),
    "row-ddp": partial(manual_tp, layer=RowLinear, with_ddp=True),
    "column-ddp": partial(manual_tp, layer=ColumnLinear, with_ddp=True),
}


def parallelize(strategy: str, model: Transformer, device: torch.device) -> ModelPart:
    if strategy != "single" and not dist.is_initialized():
        raise InvalidRecipe(f"--strategy {strategy} needs ranks: use torchrun, or --workers.")
    return STRATEGIES[strategy](model, device)
