"""Training loops in many styles. Each prints, as JSON, what it computed itself."""

import copy
import gc
import hashlib
import json
import os
import pickle
import sys
import weakref

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

STEPS = 4


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 2)).to(dtype)


def own(tensor):
    return getattr(tensor, "_local_tensor", tensor).detach()


def norm_of(tensors):
    return sum(own(tensor).double().square().sum().item() for tensor in tensors) ** 0.5


def train(model, optimizers=None, passes=1, scaler=None, clip=None, forward=None):
    optimizers = optimizers or [torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)]
    first = next(model.parameters())
    torch.manual_seed(1 + int(os.environ.get("RANK", 0)))
    for step in range(1, STEPS + 1):
        model.zero_grad()
        total = 0.0
        for _ in range(passes):
            inputs = torch.randn(4, 8).to(first.device, first.dtype)
            loss = F.mse_loss((forward or model)(inputs).float(), inputs[:, :2].float()) / passes
            (scaler.scale(loss) if scaler else loss).backward()
            total += loss.item()
        if scaler:
            if step == 2:
                first.grad.view(-1)[0] = torch.inf
            scaler.unscale_(optimizers[0])
        TOLD["losses"].append(total)
        TOLD["grad_norms"].append(norm_of(p.grad for p in model.parameters()))
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            scaler.step(optimizer) if scaler else optimizer.step()
        if scaler:
            scaler.update()
    return model


def plain():
    return train(network())


def ddp():
    return train(nn.parallel.DistributedDataParallel(network()), passes=3, clip=0.01)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    return train(fully_shard(network()))


def scaled(fused=False, device="cpu"):
    model = network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=fused)
    return train(model, [optimizer], scaler=torch.amp.GradScaler(device, init_scale=256.0))


def scaled_and_fused():
    return scaled(fused=True)


def cuda():
    return scaled(device="cuda")


def two_optimizers():
    model = network()
    first, second = (torch.optim.SGD(model[part].parameters(), lr=0.1) for part in (0, 3))
    return train(model, [first, second])


def compiled():
    model = network()
    return train(model, forward=torch.compile(model, backend="aot_eager", fullgraph=True))


def bfloat16():
    return train(network(torch.bfloat16))


def float16():
    return train(network(torch.float16))


def float64():
    return train(network(torch.float64))


def copied_and_freed():
    model = train(network())
    TOLD["pickled"] = hashlib.sha256(pickle.dumps(copy.deepcopy(model)[1:3])).hexdigest()
    TOLD["attributes"] = sorted({key for part in model.modules() for key in vars(part)})
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    TOLD["freed"] = weight() is None
    return network()


TOLD = {"losses": [], "grad_norms": []}
if "RANK" in os.environ:
    dist.init_process_group("gloo")
trained = globals()[sys.argv[1]]()
weights = [own(p).cpu().contiguous().view(torch.uint8).tolist() for p in trained.parameters()]
TOLD["weights"] = hashlib.sha256(repr(weights).encode()).hexdigest()
TOLD["norms"] = [norm_of([p]) for p in trained.parameters()]
TOLD["random"] = torch.rand(1).item()
print("told", json.dumps(TOLD))
if dist.is_initialized():
    dist.barrier()
