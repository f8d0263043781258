"""Trains a model of many tiny tensors, and prints its CPU time after each step."""

import argparse
import time

import torch


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--tensors", type=int, required=True)
    parser.add_argument("--every", type=int, required=True, help="one layer in so many learns")
    args = parser.parse_args()

    layers = [torch.nn.Linear(4, 4) for _ in range(args.tensors // 2)]
    _model = torch.nn.ModuleList(layers).requires_grad_(False)  # held, so that it gives the names
    learning = [layer.requires_grad_(True) for layer in layers[:: args.every]]
    weights: list[torch.Tensor] = [one.weight for one in learning]
    biases: list[torch.Tensor] = [one.bias for one in learning]
    optimizer = torch.optim.SGD(
        [one for layer in learning for one in layer.parameters()], lr=0.01, foreach=True
    )

    step = 0
    while input(f"{time.process_time()} s at step {step}\n"):
        outputs = torch.stack(weights) @ torch.randn(4) + torch.stack(biases)
        outputs.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1


if __name__ == "__main__":
    main()
