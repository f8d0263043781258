"""Train in a given way, and print each parameter's norms as worked out from whole tensors."""

import contextlib
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

ways = set(sys.argv[1:])
if "RANK" in os.environ:
    dist.init_process_group("gloo")
rank = dist.get_rank() if dist.is_initialized() else 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(301, 32, sparse="sparse" in ways)
        self.up, self.down = nn.Linear(32, 97), nn.Linear(97, 32)
        self.gain = nn.Parameter(torch.ones(1))  # so that a shard is empty
        self.frozen = nn.Parameter(torch.ones(32), requires_grad=False)
        self.head = nn.Linear(32, 301, bias=False)
        if "tied" in ways:
            self.head.weight = self.words.weight
        if "unused" in ways:
            self.unused = nn.Linear(2, 2, bias=False)

    def forward(self, tokens):
        hidden = self.down(self.up(self.words(tokens)).tanh()) * self.gain * self.frozen
        return nn.functional.cross_entropy(self.head(hidden).float(), tokens.roll(1))


torch.manual_seed(0)
model = wrapped = Model().to(torch.bfloat16 if "bf16" in ways else torch.float32)
torch.manual_seed(rank)
gathered = contextlib.nullcontext
if "ddp" in ways:
    wrapped = nn.parallel.DistributedDataParallel(model)
elif ways & {"fsdp2", "hsdp"}:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shape = (2, 2) if "hsdp" in ways else (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for part in model.up, model:
        fully_shard(part, mesh=mesh)
elif "fsdp1" in ways:
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    model.frozen.requires_grad_("flat" in ways)
    twin = Model()  # a flat parameter has no gradients to summon
    wrapped = FSDP(model, device_id=torch.device("cpu"), use_orig_params="flat" not in ways)

    def gathered():
        return FSDP.summon_full_params(wrapped, writeback=False)
elif "partial" in ways:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    model = nn.Module()
    model.shared = nn.Parameter(distribute_tensor(torch.ones(8), mesh, [Replicate()]))
    model.split = nn.Parameter(distribute_tensor(torch.ones(9), mesh, [Shard(0)]))

    def wrapped(tokens):
        shared = model.shared.to_local(grad_placements=[Partial()])
        return (shared * tokens[:8]).sum() + model.split.to_local().square().sum()


trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
if "zero" in ways:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizers = [ZeroRedundancyOptimizer(trained, torch.optim.Adam, lr=1e-3)]
elif "muon" in ways:
    matrices, rest = ([one for one in trained if one.dim() == dim] for dim in (2, 1))
    optimizers = [torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(rest)]
elif "by_hand" in ways:
    optimizers = []
elif ways & {"sparse", "bf16", "partial"}:
    optimizers = [torch.optim.SGD(trained, lr=1e-3)]
else:
    optimizers = [torch.optim.AdamW(trained, lr=1e-3, fused="fused" in ways)]
scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled="scaler" in ways)


def whole(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().to_dense().double().clone()


def weights():
    with gathered():
        return {name: whole(parameter) for name, parameter in model.named_parameters()}


def gradient_norms(before, tokens):
    named, scale = model.named_parameters(), scaler.get_scale()
    if "fsdp1" in ways:
        twin.load_state_dict(before)
        twin.zero_grad()
        twin.frozen.requires_grad_("flat" in ways)
        sum(map(twin, tokens)).backward()
        named, scale = list(twin.named_parameters()), dist.get_world_size()
        for _, parameter in named:
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad)
    return {name: whole(p.grad).norm().item() / scale for name, p in named if p.grad is not None}


def clip():
    if "fsdp1" in ways:
        wrapped.clip_grad_norm_(0.05)
    elif "some" in ways:
        nn.utils.clip_grad_norm_(model.up.parameters(), 0.001, norm_type=float("inf"))
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    if "twice" in ways:
        nn.utils.clip_grad_norm_(model.parameters(), 0.02)


for step in range(1, 5):
    before, tokens = weights(), torch.randint(301, (2, 12))
    wrapped.zero_grad() if "fsdp1" in ways else model.zero_grad()
    for batch in tokens:
        scaler.scale(wrapped(batch)).backward()
    if "scaler" in ways and step == 3:
        model.up.bias.grad[0] = float("inf")
    gradients = gradient_norms(before, tokens)
    if "clip" in ways:
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        clip()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    if not optimizers:
        for parameter in trained:
            parameter.data -= 0.1 * parameter.grad
    after = weights()
    norms = {
        name: [gradients.get(name), (after[name] - old).norm().item(), old.norm().item()]
        for name, old in before.items()
    }
    print("norms", json.dumps(norms))
