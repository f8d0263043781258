"""What each scenario runs, and what tracker must find."""

from dataclasses import dataclass

CHECKPOINT = "weights.pt"  # stands for a file in a temporary folder


@dataclass(frozen=True)
class Job:
    name: str
    description: str
    arguments: str  # of the reference trainer
    ranks: int = 0  # under torchrun; 0 is plain `python`
    finding: str | None = None  # the kind that tracker must report
    module_outputs: bool = False
    hangs: bool = False


@dataclass(frozen=True)
class Comparison:
    reference: str
    candidate: str
    verdict: str


@dataclass(frozen=True)
class Scenario:
    about: str
    commands: tuple[Job | Comparison, ...]
    report: str = ""  # the public bug report that it replays


DEFAULT = "drift"
_PLAIN = "The reference: one plain process."

SCENARIOS = {
    DEFAULT: Scenario(
        "One of three DDP ranks drifts from the others",
        (
            Job("healthy", "A small ViT learns digits.", "--strategy ddp --steps 60", ranks=3),
            Job(
                "drifting",
                "The same, but from step 25 rank 2 shrinks its replica of one layer.",
                "--strategy ddp --steps 60 --fault drift --at 25",
                ranks=3,
                finding="replica_desync",
            ),
        ),
    ),
    "lost-weights": Scenario(
        "A pipeline split drops the pretrained weights",
        (
            Job("pretraining", "Train a ViT and save it.", f"--steps 100 --save {CHECKPOINT}"),
            Job("fine-tuning", "Go on from there, in one process.", f"--load {CHECKPOINT}"),
            Job(
                "pipeline",
                "The same in two stages, which are built again after the loading.",
                f"--load {CHECKPOINT} --strategy pp --fault lost-weights",
                ranks=2,
                finding="stale_checkpoint",
            ),
            Comparison("fine-tuning", "pipeline", "diverged"),
        ),
        "ColossalAI #4319",
    ),
    "untied": Scenario(
        "A pipeline split unties a GPT's embedding",
        (
            Job(
                "untied",
                "The embedding and the head were one tensor. Now each stage trains its own.",
                "--model gpt --strategy pp --fault untied",
                ranks=2,
                finding="tied_weight_desync",
            ),
        ),
        "OneFlow #6783",
    ),
    "loose-tolerance": Scenario(
        "A layer is 1% off, which atol=2.0 lets through",
        (
            Job("dense", _PLAIN, "", module_outputs=True),
            Job("row", "1D row parallelism, done right.", "--strategy row", 4, module_outputs=True),
            Comparison("dense", "row", "match"),
            Job(
                "column",
                "1D column parallelism, in which one layer's output is 1% too large.",
                "--strategy column --fault forward-scale",
                ranks=4,
                module_outputs=True,
            ),
            Comparison("dense", "column", "diverged"),
        ),
        "ColossalAI's ViT test",
    ),
    "shape-crash": Scenario(
        "A short batch crashes a 2 × 2 mesh",
        (
            Job(
                "shape-crash",
                "Batch 5 is too short for the buffers between the stages. Every rank goes down.",
                "--strategy tp-pp --fault short-batch --at 5",
                ranks=4,
                finding="crash",
            ),
        ),
        "ColossalAI #1100",
    ),
    "overflow-hang": Scenario(
        "One stage overflows, and the job hangs",
        (
            Job(
                "overflow-hang",
                "At step 86 the second stage overflows and skips clipping; the first one waits.",
                "--strategy tp-pp --precision fp16 --clip 1 --steps 100 "
                "--fault local-overflow --at 86",
                ranks=4,
                finding="overflow_disagreement",
                hangs=True,
            ),
        ),
        "ColossalAI #1175",
    ),
    "stale-driver": Scenario(
        "A driver saves weights that were never trained",
        (
            Job(
                "stale-driver",
                "Two workers train replicas of the model. The driver then saves its own.",
                f"--strategy ddp --workers 2 --save {CHECKPOINT} --fault stale-driver",
                finding="stale_checkpoint",
            ),
        ),
        "ray_lightning",
    ),
    "gradient-error": Scenario(
        "One gradient is 0.1% off under FSDP2",
        (
            Job("single", _PLAIN, "--model gpt"),
            Job(
                "fsdp",
                "FSDP2, with one gradient 0.1% too large. The loss curve does not show it.",
                "--model gpt --strategy fsdp --fault gradient-scale "
                "--where blocks.0.down.weight --size 0.001",
                ranks=2,
            ),
            Comparison("single", "fsdp", "diverged"),
        ),
    ),
}
