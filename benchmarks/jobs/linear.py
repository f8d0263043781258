"""Trains two linear layers in one process. Prints its peak memory."""

import argparse

import torch
from torch import nn

from benchmarks.peak import peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--width", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    args = parser.parse_args()

    model = nn.Sequential(nn.Linear(args.width, args.width), nn.Linear(args.width, args.width))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(args.steps):
        optimizer.zero_grad()
        (model(torch.randn(1, args.width)) - 1).square().mean().backward()
        optimizer.step()
    print(peak_bytes())


if __name__ == "__main__":
    main()
