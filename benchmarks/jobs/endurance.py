"""Many tiny DDP steps. After each tenth of them a rank prints its process id."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tracker


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    tracker.init()
    model = DistributedDataParallel(nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    # A few steps more, so that the last tenth can be measured before the ranks go.
    for step in range(1, steps + 501):
        optimizer.zero_grad()
        loss = (model(torch.randn(4, 8)) - torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            tracker.log({"error": loss.item()})
        if step % (steps // 10) == 0:
            print(f"{os.getpid()}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
