"""Pipeline parallelism, on torch's own stages and schedules."""

from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .distributed import world_size
from .models import Transformer
from .part import Criterion, ModelPart
from .recipe import InvalidRecipe

MICROBATCHES = 4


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
