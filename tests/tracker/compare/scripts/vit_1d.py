"""A ViT whose every linear layer is split by rows or by columns, as in 1D tensor parallelism."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from by_hand import Enter, Leave, gathered, own, own_group
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH, HEADS, CLASSES, BATCH = 32, 4, 8, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.proj, self.norm2 = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 5, WIDTH))
        self.patches = nn.Conv2d(3, WIDTH, 4, stride=4)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        patches = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(images), -1, -1), patches], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


class Column(nn.Module):
    def __init__(self, dense, group, faulty):
        super().__init__()
        count = dense.out_features // group.size()
        self.group, self.start, self.width = group, group.rank() * count, dense.out_features
        self.weight = own(dense.weight.narrow(0, self.start, count))
        self.bias = own(dense.bias.narrow(0, self.start, count))
        self.biases = 0 if faulty else 1

    def forward(self, x):
        y = F.linear(Enter.apply(x, self.group), self.weight, self.biases * self.bias)
        return gathered(y, self.start, self.width, self.group)


class Row(nn.Module):
    def __init__(self, dense, group, faulty):
        super().__init__()
        count = dense.in_features // group.size()
        self.group, self.start = group, group.rank() * count
        self.weight, self.bias = own(dense.weight.narrow(1, self.start, count)), dense.bias
        self.biases = group.size() if faulty else 1

    def forward(self, x):
        x = Enter.apply(x, self.group).narrow(-1, self.start, self.weight.shape[1])
        return Leave.apply(F.linear(x, self.weight), self.group) + self.biases * self.bias


parser = argparse.ArgumentParser()
parser.add_argument("--split", choices=["row", "column"])
parser.add_argument("--ddp", action="store_true")
parser.add_argument("--faulty", help="the layer that adds its bias on every rank, or on none")
parser.add_argument("--steps", type=int, default=3)
args = parser.parse_args()

torch.manual_seed(0)
data = TensorDataset(torch.randn(4 * BATCH, 3, 8, 8), torch.randint(CLASSES, (4 * BATCH,)))
model, copy, copies = ViT(), 0, 1
with torch.no_grad():
    expected = model.eval()(data.tensors[0][:4])
if args.split:
    dist.init_process_group("gloo")
    world = dist.get_world_size()
    copies = min(2, world) if args.ddp else 1
    mesh = torch.arange(world).view(copies, -1)
    shards, replicas = own_group(mesh.tolist()), own_group(mesh.T.tolist())
    copy = replicas.rank()
    for name, dense in list(model.named_modules()):
        if isinstance(dense, nn.Linear):
            parent, _, leaf = name.rpartition(".")
            layer = (Row if args.split == "row" else Column)(dense, shards, name == args.faulty)
            setattr(model.get_submodule(parent), leaf, layer)
with torch.no_grad():
    torch.testing.assert_close(model(data.tensors[0][:4]), expected, rtol=1e-3, atol=2.0)
model.train()
if args.ddp:
    model = nn.parallel.DistributedDataParallel(model, process_group=replicas)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
loader = DataLoader(data, BATCH // copies, sampler=DistributedSampler(data, copies, copy, False))
for _, (images, labels) in zip(range(args.steps), loader, strict=False):
    optimizer.zero_grad()
    F.cross_entropy(model(images), labels).backward()
    optimizer.step()
