from tests.frameworks.cases.oneflow import JOB, PRIVATELY, launcher
from tests.frameworks.comparison import ComparisonCase, Job, PlantedFault
from tests.frameworks.jobs.witness import FAULT_STEP


def job(strategy, options="", ranks=2):
    command = f"{JOB} --strategy {strategy} {options}"
    return Job(command, environment="oneflow", launcher=launcher(ranks))


def alone(options=""):
    command = f"language_model.py {options}"
    return Job(command, environment="oneflow", launcher=f"python {PRIVATELY}")


# Clipping would count the gradient of the tied weight once on each stage.
UNCLIPPED = "--clip 100"
PIPELINE = ComparisonCase(
    "oneflow-pipeline",
    "OneFlow",
    "Two stages with a tied weight",
    alone(UNCLIPPED),
    job("pipeline", UNCLIPPED),
    (
        PlantedFault(
            "untied",
            "unreduced_gradients",
            1,
            "embed.words.weight",
            what="The copies' gradients are not added up",
        ),
    ),
)

CASES = (
    ComparisonCase(
        "oneflow-ddp",
        "OneFlow",
        "DDP",
        alone(UNCLIPPED),
        job("ddp", UNCLIPPED),
        (PlantedFault("summed", "gradient_scale", 1, what="The loss is summed over the ranks"),),
    ),
    ComparisonCase(
        "oneflow-global",
        "OneFlow",
        "Global tensors on dp2 × tp2, against torch",
        Job("language_model.py"),
        job("global", ranks=4),
        (PlantedFault("forward", "forward", FAULT_STEP, what="A norm's epsilon changes"),),
    ),
    PIPELINE,
)
