"""One small model with tied weights and the same batches, under the strategy that is named."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS, BATCH, LENGTH, WORDS, LR = 5, 8, 4, 11, 0.05


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.up = nn.Embedding(WORDS, 8), nn.Linear(8, 16)
        self.down, self.norm = nn.Linear(16, 8, bias=False), nn.LayerNorm(8)
        self.head = nn.Linear(8, WORDS, bias=False)
        self.head.weight = self.embed.weight
        self.norm.requires_grad_(False)

    def forward(self, ids):
        return self.head(self.norm(self.down(self.up(self.embed(ids)).relu())))


def batches(part=0, parts=1):
    generator = torch.Generator().manual_seed(1)
    data = TensorDataset(*torch.randint(WORDS, (2, STEPS * BATCH, LENGTH), generator=generator))
    sampler = DistributedSampler(data, parts, part, shuffle=False)
    return DataLoader(data, BATCH // parts, sampler=sampler)


def backward(model, ids, targets):
    cross_entropy(model(ids).flatten(0, 1), targets.flatten()).backward()


def train(model, loader, passes=backward, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=LR)
    for ids, targets in loader:
        optimizer.zero_grad()
        passes(model, ids, targets)
        optimizer.step()


def from_the_tensors():
    """By step and name, with no strategy: the weight, gradient and update norms, and the ratio."""
    model, found = Net(), {}
    for step, (ids, targets) in enumerate(batches(), 1):
        model.zero_grad()
        backward(model, ids, targets)
        for name, parameter in model.named_parameters():
            before = parameter.norm().item()
            found[step, name] = before, None, None, None
            if parameter.grad is not None:
                parameter.data -= LR * parameter.grad
                norm = parameter.grad.norm().item()
                found[step, name] = parameter.norm().item(), norm, LR * norm, LR * norm / before
    return found


def tensor_parallel_by_hand(rank):
    """Two replicas of two shards."""
    mesh = init_device_mesh("cpu", (2, 2))
    across, along, model = mesh.get_group(1), mesh.get_group(0), Net()
    model.up.weight = nn.Parameter(model.up.weight.detach().chunk(2)[rank % 2].clone())
    model.up.bias = nn.Parameter(model.up.bias.detach().chunk(2)[rank % 2].clone())
    model.down.weight = nn.Parameter(model.down.weight.detach().chunk(2, 1)[rank % 2].clone())

    def summed(tensor):
        dist.all_reduce(total := tensor.detach().clone(), group=across)
        return total

    def passes(model, ids, targets):
        hidden = model.embed(ids)
        hidden.register_hook(summed)
        part = model.down(model.up(hidden).relu())
        whole = part - part.detach() + summed(part)
        backward(lambda _: model.head(model.norm(whole)), ids, targets)
        for parameter in model.parameters():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad.div_(2), group=along)

    train(model, batches(rank // 2, 2), passes)


def pipeline_by_hand(rank):
    """Each stage numbers its layers from 0."""
    model = Net()
    layers = [model.down, model.norm, model.head] if rank else [model.embed, model.up, nn.ReLU()]
    stage, tied = nn.Sequential(*layers), model.embed.weight
    del model

    def passes(stage, ids, targets):
        received = torch.empty(BATCH, LENGTH, 16)
        if rank:
            dist.recv(received, 0)
            backward(stage, received.requires_grad_(), targets)
            dist.send(received.grad, 0)
        else:
            dist.send((hidden := stage(ids)).detach(), 1)
            dist.recv(received, 1)
            hidden.backward(received)
        dist.all_reduce(tied.grad)

    train(stage, batches(), passes)


def data_parallel(strategy, rank, ranks):
    model, optimizer = Net(), None
    if strategy == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    elif strategy == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")))
    elif strategy == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    if strategy == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=LR)
    train(model, batches(rank, ranks), optimizer=optimizer)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    by_hand = {"tp": tensor_parallel_by_hand, "pp": pipeline_by_hand}
    if sys.argv[1] in by_hand:
        by_hand[sys.argv[1]](dist.get_rank())
    else:
        data_parallel(sys.argv[1], dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
