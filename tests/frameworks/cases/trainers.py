"""Lightning, Hugging Face's Trainer and Accelerate."""

from tests.frameworks.case import Case, Fault

LIGHTNING = {
    "parameters": ("body.0.weight", "head.bias"),
    "launcher": "python",
    "metrics": ("train_loss", "val_loss", "epoch", "lr-SGD"),
    "config": {"width": 16, "lr": 0.05},
}

DRIFT = (Fault(parameter="head.weight"),)

CASES = (
    Case(
        "lightning-ddp_fork",
        "lightning_fit.py --strategy ddp_fork",
        **LIGHTNING,
        faults=(),
        heavy=False,
    ),
    Case("lightning-ddp", "lightning_fit.py --precision 16-mixed", **LIGHTNING, faults=DRIFT),
    Case(
        "lightning-ddp_spawn",
        "lightning_fit.py --strategy ddp_spawn --precision bf16-mixed",
        variables={"LIGHTNING_PACKAGE": "lightning.pytorch"},
        environment="trainers",
        **LIGHTNING,
        faults=DRIFT,
    ),
    Case(
        "fabric",
        "fabric_loop.py",
        parameters=("blocks.0.weight", "head.bias"),
        faults=(Fault(parameter="head.bias"),),
        launcher="python",
        layout="dp2",
    ),
    Case(
        "transformers",
        "transformers_trainer.py",
        parameters=("transformer.wte.weight", "transformer.h.0.attn.c_attn.weight"),
        faults=(Fault(parameter="transformer.wpe.weight"),),
        environment="trainers",
        metrics=("loss", "grad_norm", "eval_loss", "train_runtime"),
        config={"learning_rate": 0.01, "n_layer": 1},
    ),
    Case(
        "accelerate",
        "accelerate_loop.py",
        parameters=("0.weight", "2.bias"),
        faults=(Fault(parameter="2.weight"),),
        environment="trainers",
        metrics=("train_loss", "gradient.norm"),
        config={"lr": 0.01, "width": 16},
    ),
)
