"""Each rank holds a run of blocks, and microbatches pass through them on a 1F1B schedule."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from ..models import Transformer
from ..recipe import Unworkable
from .share import Criterion, Share

MICROBATCHES = 4


def split_stages(model: Transformer, device: torch.device, mesh: DeviceMesh | None = None) -> Share:
    if mesh is None:
        mesh = init_device_mesh(
            device.type, (dist.get_world_size(), 1), mesh_dim_names=("pp", "tp")
        )
    index, stages = mesh.get_local_rank("pp"), mesh["pp"].size()
    if not 2 <= stages <= min(len(model.blocks), MICROBATCHES):
        raise Unworkable(f"a pipeline has 2 to {MICROBATCHES} stages, and a --depth of as many.")
    ties = _ties(model, mesh)
    _keep_stage(model, index, stages)
    stage = PipelineStage(model, index, stages, device, group=mesh.get_group("pp"))
    schedule = functools.cache(lambda criterion: Schedule1F1B(stage, MICROBATCHES, criterion))

    def learn(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor | None:
        if len(inputs) % MICROBATCHES:
            raise Unworkable(f"a pipeline needs a batch that is a multiple of {MICROBATCHES}.")
        losses: list[Tensor] = []
        given = [inputs] if stage.is_first else []
        schedule(criterion).step(*given, target=labels if stage.is_last else None, losses=losses)
        for parameter, ends in ties:
            dist.all_reduce(parameter.grad, group=ends)
        return torch.stack(losses).mean().detach() if losses else None

    return Share(model, learn, ties=ties)


def _ties(model: Transformer, mesh: DeviceMesh) -> list[tuple[Tensor, dist.ProcessGroup]]:
    """A tied embedding becomes two copies, whose gradients the first and last stages add up."""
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
