"""Trains a small transformer under DDP on random tokens, and prints each step's number."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY, WIDTH, LENGTH, BATCH = 256, 64, 32, 4


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--flip", type=int, help="the step in which a bit flips on rank 1")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True) for _ in "12"]
    parts = [nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY)]
    model = DistributedDataParallel(nn.Sequential(*parts))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(VOCABULARY, (args.steps * BATCH * dist.get_world_size(), LENGTH + 1))
    dataset = TensorDataset(tokens[:, :-1], tokens[:, 1:])
    loader = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset))

    def report(step: int) -> None:
        if dist.get_rank() == 0:
            print(f"step {step}", flush=True)

    dist.barrier()
    report(0)
    for step, (inputs, targets) in enumerate(loader, start=1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        if step == args.flip and dist.get_rank() == 1:
            next(model.parameters()).data.view(torch.int32)[3, 5] ^= 1 << 8
        optimizer.step()
        report(step)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
