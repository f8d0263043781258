"""The runs that screenshots.py shows beside the demo's: a sweep, and a run with two bad layers."""

import itertools

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import tracker

STEPS, WIDTH, TRAINING = 240, 32, 1400


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = x + self.down(self.up(x).relu())
        return out


class Net(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.embed = nn.Linear(64, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.head(self.blocks(self.embed(x)))
        return out


def train(name: str, lr: float, seed: int, depth: int = 1, is_damaged: bool = False) -> None:
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    torch.manual_seed(seed)
    model = Net(depth)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    with tracker.init(project="digits", name=name, config={"lr": lr, "seed": seed}):
        tracker.watch(model)
        for step in range(1, STEPS + 1):
            if is_damaged and step == 70:
                model.get_parameter("blocks.1.up.bias").data.fill_(-20)  # its ReLU dies
            if is_damaged and step == 160:
                model.get_parameter("blocks.5.up.weight").data.mul_(8)  # the loss spikes
            batch = torch.randint(TRAINING, (128,))
            optimizer.zero_grad()
            cross_entropy(model(pixels[batch]), digits[batch]).backward()
            optimizer.step()
            if step % 10 == 0:
                with torch.no_grad():
                    scores, truth = model(pixels[TRAINING:]), digits[TRAINING:]
                accuracy = (scores.argmax(1) == truth).float().mean()
                values = {"eval/loss": cross_entropy(scores, truth), "eval/accuracy": accuracy}
                tracker.log(values, step=step)


if __name__ == "__main__":
    for lr, seed in itertools.product((0.0003, 0.001, 0.003), range(3)):
        train(f"lr{lr}-seed{seed}", lr, seed)
    train("damaged", 0.002, 0, depth=8, is_damaged=True)
