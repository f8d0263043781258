"""Train with DDP or FSDP2, and reduce the loss. With a fault, rank 1 goes wrong at step 7."""

import argparse
import ctypes
import os
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from world import WIDTH, join, keep_gpu_busy, network, wait_for_data

parser = argparse.ArgumentParser()
parser.add_argument("fault", nargs="?", default="")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--backend", default="nccl")
parser.add_argument("--timeout", type=int, default=600, help="of the process group, in seconds")
parser.add_argument("--wait", action="store_true", help="for the all_reduce, in a call of its own")
parser.add_argument("--rocm", action="store_true", help="claim to be, and forbid its dump")
parser.add_argument("--gil", action="store_true", help="rank 0 holds the GIL while it waits")
parser.add_argument("--gpu-seconds", type=float, nargs=2, default=[0, 0], help="a step, by rank")
parser.add_argument("--loader-seconds", type=float, nargs=2, default=[0, 0])
parser.add_argument("--unread", action="store_true", help="the host never waits for the loss")
args = parser.parse_args()

rank, device = join(args.timeout, args.backend)
model = network(device)
if args.fsdp:
    from torch.distributed.fsdp import fully_shard

    for module in (model[0], model[2], model):
        fully_shard(module)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
if args.rocm:
    torch.version.hip, torch._C._distributed_c10d._dump_nccl_trace = "6.4", lambda *_: os._exit(9)


def collate(samples):
    time.sleep(args.loader_seconds[rank > 0])
    return torch.stack(samples).pin_memory()


for step, inputs in enumerate(DataLoader(torch.randn(160, WIDTH), 8, collate_fn=collate), 1):
    fault = args.fault if (rank, step) == (1, 7) else None
    optimizer.zero_grad()
    keep_gpu_busy({"stuck-forward": 3600, "long-kernel": 9}.get(fault, args.gpu_seconds[rank > 0]))
    outputs = model(inputs.to(device, non_blocking=True))
    if fault == "stuck-backward":
        outputs.register_hook(lambda _: keep_gpu_busy(3600))
    loss = outputs.square().mean()
    if fault == "no-backward":
        wait_for_data()
    loss.backward()
    if fault == "no-reduce":
        wait_for_data()
    if "gloo" in args.backend:
        dist.all_reduce(torch.ones(3))
    if fault == "no-reduce-on-gpu":
        wait_for_data()
    total = loss.detach().clone()
    if fault != "skips-reduce":
        work = dist.all_reduce(total, async_op=args.wait)
        if args.wait:
            work.wait()
    if args.gil and rank == 0:
        ctypes.PyDLL(None).cudaDeviceSynchronize()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if args.fault == "no-more" and (rank, step) == (1, 6):
        wait_for_data()
    if not args.unread:
        total.item()

torch.cuda.synchronize()
dist.destroy_process_group()
