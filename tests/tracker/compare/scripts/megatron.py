"""A GPT split by hand: heads of a fused qkv, uneven vocabulary shards, renumbered stages."""

import argparse
import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from by_hand import Enter, Leave, gathered, own, own_group
from torch import nn

VOCABULARY, WIDTH, HEAD, LENGTH, BATCH = 37, 16, 4, 6, 8

parser = argparse.ArgumentParser()
for option in ("--tp", "--pp", "--accumulate"):
    parser.add_argument(option, type=int, default=1)
for option in ("--bf16", "--pad", "--apart", "--cloned"):
    parser.add_argument(option, action="store_true")
parser.add_argument("--fault", default="")
args = parser.parse_args()
group = None


def enter(x):
    return Enter.apply(x, group) if group and args.fault != "no_input_reduce" else x


def leave(x):
    return Leave.apply(x, group) if group else x


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.start = nn.Parameter(0.3 * torch.randn(VOCABULARY, WIDTH)), 0

    def forward(self, tokens):
        places = tokens - self.start
        here = (places >= 0) & (places < len(self.weight))
        return leave(F.embedding(places * here, self.weight) * here[..., None])


class Decoder(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.norm, self.weight, self.start = nn.LayerNorm(WIDTH), embedding.weight, 0

    def forward(self, x):
        logits = F.linear(enter(self.norm(x)), self.weight)
        return gathered(logits, self.start, VOCABULARY, group) if group else logits


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out, self.norm2 = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 25), nn.Linear(25, WIDTH)
        for layer in (self.qkv, self.out, self.up, self.down):
            nn.init.zeros_(layer.bias)

    def forward(self, x):
        y = enter(self.norm1(x))
        parts = [self.q(y), self.k(y), self.v(y)] if args.apart else self.qkv(y).chunk(3, -1)
        q, k, v = (part.unflatten(2, (-1, HEAD)).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + leave(F.linear(y, self.out.weight)) + self.out.bias
        y = F.gelu(self.up(enter(self.norm2(x))))
        if args.fault == "bias_twice":
            return x + leave(self.down(y))
        return x + leave(F.linear(y, self.down.weight)) + self.down.bias

    def shard(self, rank):
        def part(values, axis, index=rank):
            return own(values.tensor_split(args.tp, axis)[index])

        for name in ("weight", "bias"):
            heads = part(getattr(self.qkv, name).unflatten(0, (3, -1)), 1)
            setattr(self.qkv, name, own(heads.flatten(0, 1)))
            setattr(self.up, name, part(getattr(self.up, name), 0))
        index = {"misplaced": args.tp - 1 - rank, "repeated": 0}.get(args.fault, rank)
        self.out.weight, self.down.weight = (
            part(self.out.weight, 1, index),
            part(self.down.weight, 1),
        )

    def take_apart(self):
        for name, *values in zip("qkv", *(p.chunk(3) for p in self.qkv.parameters()), strict=True):
            setattr(self, name, nn.Linear(1, 1))
            getattr(self, name).weight, getattr(self, name).bias = map(own, values)
        del self.qkv


def build():
    embedding, first = Embedding(), Block()
    blocks = [first, copy.deepcopy(first) if args.cloned else Block()]
    return nn.Sequential(embedding, *blocks, Decoder(embedding))


def shard(model, rank):
    rows = VOCABULARY // args.tp + (args.fault != "remainder")
    table = model[0].weight.detach()
    if args.pad:
        table = torch.cat([table, torch.randn(rows * args.tp - VOCABULARY, WIDTH)])
    model[0].weight = model[-1].weight = own(table[rank * rows :][:rows])
    model[0].start = model[-1].start = rank * rows
    for block in model[1:-1]:
        block.shard(rank)


torch.manual_seed(0)
model, tokens = build(), torch.randint(VOCABULARY, (4, BATCH, LENGTH + 1))
stage, place, copies = 0, 0, 1
if args.tp * args.pp > 1:
    dist.init_process_group("gloo")
    mesh = torch.arange(dist.get_world_size()).view(args.pp, -1, args.tp)
    ends, replicas, shards = (
        own_group(mesh.movedim(n, 2).flatten(0, 1).tolist()) for n in range(3)
    )
    stage, place, copies = ends.rank(), replicas.rank(), replicas.size()
    if args.fault == "rebuilt":
        model = build()
    if args.tp > 1:
        group = shards
        shard(model, shards.rank())
if args.apart:
    for block in model[1:-1]:
        block.take_apart()
tied = model[0].weight
if args.pp > 1:
    model = nn.Sequential(*list(model)[2 * stage :][:2])
    peer = dist.get_global_rank(ends, 1 - stage)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
dtype = torch.bfloat16 if args.bf16 else None


def received(batch):
    values = torch.empty(len(batch), LENGTH, WIDTH)
    dist.recv(values, peer)
    return values


for whole in tokens:
    optimizer.zero_grad()
    for batch in whole[place::copies].chunk(args.accumulate):
        inputs = received(batch).requires_grad_() if stage else batch[:, :-1]
        with torch.autocast("cpu", dtype, enabled=args.bf16):
            outputs = model(inputs)
        if stage < args.pp - 1:
            dist.send(outputs.detach(), peer)
            outputs.backward(received(batch))
            continue
        loss = F.cross_entropy(outputs.float().flatten(0, 1), batch[:, 1:].flatten())
        (loss / args.accumulate / copies).backward()
        if stage:
            dist.send(inputs.grad, peer)
    if args.pp > 1 and args.fault != "untied":
        dist.all_reduce(tied.grad, group=ends)
    for parameter in model.parameters() if copies > 1 else ():
        dist.all_reduce(parameter.grad, group=replicas)
    optimizer.step()
