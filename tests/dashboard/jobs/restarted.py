"""60 steps with a checkpoint at every tenth. It crashes once, and a rank drifts in each attempt."""

import os

import torch
import torch.distributed as dist

# The store outlives a restart, and still holds the first attempt's addresses.
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
torch.manual_seed(0)
model, done = torch.nn.Linear(8, 4), 0
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    done = state["step"]
wrapped = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(done + 1, 61):
    inputs = torch.randn(8, 8, generator=torch.Generator().manual_seed(step * size + rank))
    optimizer.zero_grad()
    wrapped(inputs).square().mean().backward()
    if (rank, step >= 55) == (1, True) or (rank, step >= 25, done) == (2, True, 0):
        model.bias.grad -= 50 * model.bias.detach()
    optimizer.step()
    if step % 10 == 0 and rank == 0:
        torch.save({"model": model.state_dict(), "step": step}, "last.pt")
    dist.barrier()
    if (step, done, rank) == (45, 0, 0):
        raise RuntimeError("the disk went away")
