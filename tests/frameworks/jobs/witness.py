"""What every job of the framework suite shares: its options, and its own account of its losses.

It imports no framework, and keeps to Python 3.9.
"""

import argparse
import json
import os

STEPS = 8
FAULT_STEP = 5
FAULT_RANK = 1


def options(**defaults):
    """`--fault`, and an option for each keyword, of its default's type."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--fault", default="")
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_known_args()[0]  # launchers add options of their own


def report(rank, step, folder=".", **values):
    """The framework's own `loss`, and perhaps `grad_norm`, `lr` or `overflow`, for a step.

    A loss that the framework has taken over all the ranks is a `mean_loss`.
    """
    row = {"rank": rank, "step": step, **{key: float(value) for key, value in values.items()}}
    with open(os.path.join(folder, f"reported-{rank}.jsonl"), "a") as file:
        file.write(json.dumps(row) + "\n")
