from tests.frameworks.comparison import ComparisonCase, Job, PlantedFault
from tests.frameworks.jobs.witness import FAULT_STEP

# `dev.py frameworks` runs the tests that have `deepspeed` in their id.
IN_CI = ("zero1-fp16", "zero2-bf16", "zero3-bf16", "pipeline-fp32")
PRELOAD = ("deepspeed", "torch._inductor.compile_fx")  # which `initialize` goes on to import
FORWARD = PlantedFault("forward", "forward", FAULT_STEP, what="A norm's epsilon changes")
BACKWARD = PlantedFault(
    "backward",
    "backward",
    FAULT_STEP,
    "blocks.0.up.bias",
    what="Half of an input's gradient is lost",
)
RATE = PlantedFault("rate", "updates", FAULT_STEP, what="One rank has another learning rate")
DIVIDED_TWICE = PlantedFault("divided_twice", "gradient_scale", 1, what="The loss is divided twice")
UNCLIPPED = PlantedFault("unclipped", "gradient_scale", 1, what="Gradients are not clipped")
LATE_LOAD = PlantedFault(
    "late_load",
    "fresh_weights",
    0,
    "words.weight",
    what="Weights are loaded after the masters are made",
)
PRIMED = PlantedFault("primed", "updates", 1, what="Adam first steps on zero gradients")
FIRST_STAGE_NORM = PlantedFault(
    "first_stage_norm", "gradient_scale", 1, what="Clipping takes the first stage's norm"
)
UNSCALED = PlantedFault("unscaled", "gradient_scale", 1, what="The loss is not scaled")
UNTIE = PlantedFault(
    "untie", "unreduced_gradients", 1, "words.weight", what="Tied gradients are not summed"
)


def case(name, strategy, options, *faults, ranks=2, both=""):
    job = Job(f"deepspeed_tagger.py {options} {both}", ranks, "deepspeed", PRELOAD)
    reference = Job(f"tagger.py {both}")
    name = f"deepspeed-{name}" if name in IN_CI else f"ds-{name}"
    return ComparisonCase(name, "DeepSpeed", strategy, reference, job, faults)


def zero(stage, precision, *faults, offload=False, **others):
    name = f"zero{stage}-{precision}" + "-offload" * offload
    strategy = f"{f'ZeRO {stage}' if stage else 'No ZeRO'}, {precision}" + ", offload" * offload
    options = f"--stage {stage} --precision {precision} --offload {offload:d}"
    return case(name, strategy, options, *faults, **others)


CASES = (
    zero(0, "bf16", PRIMED),
    zero(0, "fp16", UNSCALED),
    zero(1, "fp32", RATE, ranks=4),
    zero(1, "bf16", DIVIDED_TWICE),
    zero(1, "fp16", FORWARD),
    zero(2, "fp32", BACKWARD, both="--frozen 1"),
    zero(2, "bf16", LATE_LOAD),
    zero(2, "fp16", RATE),
    zero(2, "bf16", UNCLIPPED, offload=True),
    zero(3, "fp32", FORWARD, ranks=4, both="--frozen 1"),
    zero(3, "bf16", BACKWARD),
    zero(3, "fp16", DIVIDED_TWICE),
    zero(3, "bf16", RATE, offload=True),
    case("pipeline-fp32", "Pipeline, fp32", "--stages 2", UNTIE, FIRST_STAGE_NORM),
    case(
        "pipeline-zero1-bf16",
        "Pipeline with ZeRO 1, bf16",
        "--stages 2 --stage 1 --precision bf16",
        BACKWARD,
        ranks=4,
    ),
)
