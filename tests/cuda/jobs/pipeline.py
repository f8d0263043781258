"""Train two stages joined by batch_isend_irecv. With a fault, rank 1 goes wrong at step 31."""

import sys

import torch
import torch.distributed as dist
from world import WIDTH, batch, join, network, wait_for_data

rank, device = join()
stage = network(device)
optimizer = torch.optim.AdamW(stage.parameters())
messages = dist.new_group()
(dist.recv if rank else dist.send)(
    torch.ones(1, device=device), 1 - rank, messages
)  # connects them


def transfer(operation, tensor):
    for work in dist.batch_isend_irecv([dist.P2POp(operation, tensor, 1 - rank)]):
        work.wait()
    return tensor


for step in range(1, 35):
    fault = sys.argv[1] if step == 31 else None
    optimizer.zero_grad()
    if rank == 0:
        hidden = stage(batch(device, step))
        transfer(dist.isend, hidden.detach())
        hidden.backward(transfer(dist.irecv, torch.empty_like(hidden)))
        optimizer.step()
        dist.send(torch.ones(1, device=device), 1, messages)
    else:
        # Posted early, so it is pending whatever else this rank does.
        done = dist.irecv(torch.empty(1, device=device), 0, messages)
        wait_for_data({"late": 10, "absent": 3600}.get(fault, 0))
        if fault == "sends-first":
            transfer(dist.isend, torch.ones(8, WIDTH, device=device))
        hidden = transfer(dist.irecv, torch.empty(8, WIDTH, device=device)).requires_grad_()
        loss = stage(hidden).square().mean()
        loss.backward()
        transfer(dist.isend, hidden.grad)
        optimizer.step()
        done.wait()
        loss.item()

torch.cuda.synchronize()
dist.destroy_process_group()
