"""Ray Train, alone and with Lightning, and the older ray_lightning."""

from tests.frameworks.case import Case, Fault


def untrained(parameter):
    return Fault("untrained", "stale_checkpoint", step=None, rank=None, parameter=parameter)


LIGHTNING = {
    "parameters": ("body.0.weight", "head.bias"),
    "faults": (untrained("head.weight"),),
    "launcher": "python",
    "metrics": ("train_loss", "val_loss"),
    "config": {"width": 16, "lr": 0.05},
}

CASES = (
    Case(
        "ray",
        "on_loopback.py ray_train.py",
        parameters=("0.weight", "2.bias"),
        faults=(untrained("2.weight"),),
        environment="trainers",
        launcher="python",
        metrics=("train_loss",),
        config={"lr": 0.05},
    ),
    Case(
        "ray-lightning",
        "on_loopback.py ray_train.py --loop lightning",
        variables={"LIGHTNING_PACKAGE": "lightning.pytorch"},
        environment="trainers",
        **LIGHTNING,
    ),
    Case(
        "ray_lightning",
        "on_loopback.py ray_lightning_fit.py",
        environment="ray_lightning",
        **LIGHTNING,
    ),
)
