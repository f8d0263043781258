"""Ranks that begin with different weights, or that take no steps: by mistake, and on purpose."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from loop import CLASSES, FEATURES, SplitBlock, average, ddp, main, network, rank, train
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def _from_loader(parts=None, part=None):
    """A loss on the next batch. With one part, each rank has the whole data set."""
    inputs = torch.randn(256, FEATURES, generator=torch.Generator().manual_seed(0))
    samples = TensorDataset(inputs, inputs[:, :CLASSES].argmax(1))
    sampler = None if parts == 1 else DistributedSampler(samples, parts, part)
    batches = iter(DataLoader(samples, 8, sampler is None, sampler))

    def loss(model, step):
        inputs, labels = next(batches)
        return F.cross_entropy(model(inputs), labels)

    return loss


def never_wrapped():
    model = network(seed=rank())
    del model.norm
    train(model, loss=_from_loader())


def never_wrapped_with_a_norm_and_a_logged_loss():
    model = network(seed=rank())
    dist.barrier()
    train(model, loss=_from_loader(), after=lambda step: dist.all_reduce(torch.ones(2)))
    dist.all_gather([torch.empty(50), torch.empty(50)], torch.zeros(50))


def never_wrapped_with_a_pretrained_body():
    model = network()
    torch.manual_seed(1 + rank())
    model.head.reset_parameters()
    train(model, loss=_from_loader())


def trials_by_seed():
    train(network(seed=rank()), loss=_from_loader(parts=1))


def trials_by_rate():
    model = network(seed=rank())
    train(model, torch.optim.SGD(model.parameters(), 0.1 / (1 + rank())), loss=_from_loader())


def averaged_now_and_then():
    model = network(seed=rank())
    train(model, loss=_from_loader(), after=lambda step: step % 5 or average(model.parameters()))


def tensor_parallel():
    train(SplitBlock(), loss=_from_loader(parts=2, part=0))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, shard):
        shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
        dist.all_gather(shards, shard)
        return torch.cat(shards)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone(memory_format=torch.contiguous_format))
        return gradient.chunk(dist.get_world_size())[rank()]


class _Sharded(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(rank())
        self.weight = nn.Parameter(torch.randn(CLASSES // 2, FEATURES))

    def forward(self, inputs):
        return F.linear(inputs, _Gather.apply(self.weight))


def sharded_by_hand():
    train(_Sharded(), loss=_from_loader())


def drift_beside_an_evaluator():
    """It goes on only once the test has seen the finding, and has made the file in argv."""
    trainers = dist.new_group([0, 1, 2])
    if rank() < 3:
        model = network()

        def before(step):
            if (step, rank()) == (4, 1):
                model.head.bias.grad += 1

        train(ddp(model, process_group=trainers), before=before)
    while not Path(sys.argv[2]).exists():
        time.sleep(0.1)


main(globals())
