"""Two ranks under DDP. Each of the steps 2 to 6 pauses in one phase, on rank 1."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

PAUSE_S = 0.2
PAUSES = {2: "data", 3: "forward", 4: "backward", 5: "optimizer", 6: "other"}


def pause(phase):
    if dist.get_rank() == 1 and PAUSES.get(step) == phase:
        time.sleep(PAUSE_S)


class Optimizer(torch.optim.Optimizer):
    def step(self):
        pause("optimizer")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model, step = nn.parallel.DistributedDataParallel(nn.Linear(2, 1)), 1
    optimizer = Optimizer(model.parameters(), {})
    rows = list(torch.rand(14, 2) + dist.get_rank())
    for batch in DataLoader(rows, 2, collate_fn=lambda own: pause("data") or torch.stack(own)):
        pause("forward")
        (output := model(batch)).register_hook(lambda _: pause("backward"))
        output.sum().backward()
        optimizer.step()
        step += 1
        pause("other")
    dist.destroy_process_group()
