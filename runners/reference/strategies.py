"""The kinds of parallelism. Each takes the full model and changes it in place.

torch's FSDP, tensor-parallel and pipelining modules are slow to import, so each loads on demand.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .distributed import world_size
from .manual_tp import ColumnLinear, RowLinear
from .models import HEADS, Transformer
from .recipe import InvalidRecipe

MICROBATCHES = 4

Criterion = Callable[[Tensor, Tensor], Tensor]
# Computes gradients from inputs and labels. Returns the loss, on the ranks that have it.
ForwardBackward = Callable[[Tensor, Tensor, Criterion], Tensor | None]


@dataclass
class ModelPart:
    """What a strategy gives the training loop of one rank."""

    model: Transformer  # what is left of it on this rank
    forward_backward: ForwardBackward
    dp_rank: int = 0
    dp_size: int = 1
    tied: list[tuple[Tensor, dist.ProcessGroup]] = field(default_factory=list)  # across stages
    overflow_group: dist.ProcessGroup | None = None  # they skip a step together; None is all ranks


def _plain_pass(module: nn.Module) -> ForwardBackward:
    def forward_backward(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor:
        loss = criterion(module(inputs), labels)
        loss.backward()
        return loss.detach()

    return forward_backward


def single(model: Transformer, device: torch.device) -> ModelPart:
    if world_size() > 1:
        raise InvalidRecipe(f"{world_size()} ranks need a --strategy other than single.")
    return ModelPart(model, _plain_pass(model))


def ddp(
    model: Transformer, device: torch.device, group: dist.ProcessGroup | None = None
) -> ModelPart:
    devices = [device] if device.type == "cuda" else None
    wrapped = nn.parallel.DistributedDataParallel(model, devices, process_group=group)
    return ModelPart(model, _plain_pass(wrapped), dist.get_rank(group), dist.get_world_size(group))


def fsdp(model: Transformer, device: torch.device) -> ModelPart:
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (world_size(),), mesh_dim_names=("dp",))
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh)
    return ModelPart(model, _plain_pass(model), dist.get_rank(), world_size())


def tp(model: Transformer, device: torch.device, mesh: DeviceMesh | None = None) -> ModelPart:
    """Megatron's layout on DTensors: ranks split each block's heads and hidden units."""
    from torch.distributed.tensor import parallel

    if mesh is None:
        mesh = init_device_mesh(device.type, (world_size(),), mesh_dim_names=("tp",))
    if HEADS % mesh.size():
        raise InvalidRecipe(f"{HEADS} heads cannot be split evenly over {mesh.size()} ranks.")
    plan: dict[str, parallel.ParallelStyle] = {
        **{name: parallel.ColwiseParallel() for name in ("query", "key", "value", "up")},
        **{name: parallel.RowwiseParallel() for name in ("mix", "down")},
    }
    for block in model.blocks.values():
        parallel.parallelize_module(block, mesh, plan)
    return ModelPart(model, _plain_pass(model))


def pp(model: Transformer, device: torch.device, mesh: DeviceMesh | None = None) -> ModelPart:
    """Each stage holds some of the blocks, and microbatches pass through on a 1F1B schedule."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    if mesh is None:
        mesh = init_device_mesh(device.type, (world_size(), 1), mesh_dim_names=("pp", "tp"))
    index, stages = mesh.get_local_rank("pp"), mesh["pp"].size()
    if not 2 <= stages <= min(len(model.blocks), MICROBATCHES):
        raise InvalidRecipe(f"a pipeline has 2 to {MICROBATCHES} stages, and a --depth of as many.")
    tied = _tied_weights(model, mesh)
    _keep_stage(model, index, stages)
    stage = PipelineStage(model, index, stages, device, group=mesh.get_group("pp"))
    schedule = cache(lambda criterion: Schedule1F1B(stage, MICROBATCHES, criterion))

    def forward_backward(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor | None:
        if len(inputs) % MICROBATCHES:
            raise InvalidRecipe(f"a pipeline needs a batch that is a multiple of {MICROBATCHES}.")
        losses: list[Tensor] = []
        given = [inputs] if stage.is_first else []
        schedule(criterion).step(*given, target=labels if stage.is_last else None, losses=losses)
        for parameter, ends in tied:
            dist.all_reduce(parameter.grad, group=ends)
        return torch.stack(losses).mean().detach() if losses else None

    return ModelPart(model, forward_backward, tied=tied)


def _tied_weights(model: Transformer, mesh: DeviceMesh) -> list[tuple[Tensor, dist.ProcessGroup]]:
    """A tied embedding becomes two replicas, whose gradients the first and last stages add up."""
    assert model.embed is not None and model.head is not None
    weight = model.embed.tokens.weight
    if model.head.weight is not weight:
        return []
    ends, _ = dist.new_subgroups_by_enumeration(mesh.mesh[[0, -1]].T.tolist())
    return [(weight, ends)] if isinstance(ends, dist.ProcessGroup) else []


def _keep_stage(model: Transformer, index: int, stages: int) -> None:
    names = list(model.blocks)
    for number, name in enumerate(names):
        if number * stages // len(names) != index:
            del model.blocks[name]
    if index > 0:
        model.embed = None
    if index < stages - 1:
        model.norm = model.head = None


def tp_pp(model: Transformer, device: torch.device) -> ModelPart:
    """Two pipeline stages, each tensor-parallel over half of the ranks."""
    if world_size() % 2:
        raise InvalidRecipe("two stages need an even number of ranks.")
    mesh = init_device_mesh(device.type, (2, world_size() // 2), mesh_dim_names=("pp", "tp"))
    tp(model, device, mesh["tp"])
    return pp(model, device, mesh)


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
    return ModelPart(model, _plain_pass(model))


STRATEGIES: dict[str, Callable[[Transformer, torch.device], ModelPart]] = {
    "single": single,
    "ddp": ddp,
    "fsdp": fsdp,
    "tp": tp,
    "pp": pp,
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
