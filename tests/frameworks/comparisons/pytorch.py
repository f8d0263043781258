"""torch's own strategies, as the reference trainer applies them."""

from tests.frameworks.comparison import ComparisonCase, Job, PlantedFault

TRAINER = "-m tracker.runners.reference --steps 6 --batch 16 --width 16"
STRUCK, STEP = "blocks.1.up.weight", 3
ONE_GRADIENT = f"--where {STRUCK} --at {STEP}"

UNWRAPPED = PlantedFault(
    "unwrapped", "unreduced_gradients", 1, what="The model is called without its wrapper"
)
LOCAL_STEP = PlantedFault("local-step", "updates", 1, what="Updates are not broadcast")
SCALED = PlantedFault(
    "gradient-scale", "gradient_scale", STEP, STRUCK, what="One gradient is 1% too large"
)
NOISY = PlantedFault(
    "gradient-noise", "backward", STEP, STRUCK, what="One gradient has 1% of noise"
)
HELD_BACK = PlantedFault(
    "no-all-reduce",
    "missing_gradients",
    1,
    "blocks.1.attention_norm.weight",
    what="A block's all-reduce is left off",
)
FORWARD = PlantedFault("forward-scale", "forward", 1, what="A layer's output is 1% too large")
NORMS = PlantedFault(
    "unreduced-norms",
    "unreduced_gradients",
    1,
    "blocks.0.attention_norm.weight",
    what="The norms' gradients are not summed",
)
POSITIONS = PlantedFault("local-positions", "forward", 1, what="Positions are not offset")
MASK = PlantedFault("local-mask", "forward", 1, what="The causal mask is not offset")
EXPERTS = PlantedFault(
    "summed-experts",
    "gradient_scale",
    1,
    "blocks.0.moe.experts.0.0.weight",
    what="The experts' gradients are not averaged",
)
LOST = PlantedFault("lost-weights", "fresh_weights", 0, what="The stages are built anew")
UNTIED = PlantedFault(
    "untied",
    "unreduced_gradients",
    1,
    "embed.tokens.weight",
    what="The tied weight's gradients are not summed",
)


def case(name, strategy, *faults, ranks=2, model="gpt", options="", heavy=True):
    plain = f"{TRAINER} --model {model}"
    jobs = Job(plain), Job(f"{plain} --strategy {name} {options}", ranks)
    return ComparisonCase(f"pytorch-{name}", "PyTorch", strategy, *jobs, faults, heavy=heavy)


CASES = (
    case("ddp", "DDP", UNWRAPPED),
    case("zero", "`ZeroRedundancyOptimizer`", LOCAL_STEP, heavy=False),
    case("fsdp", "FSDP2", SCALED, options=ONE_GRADIENT),
    case("hsdp", "FSDP2, hybrid sharding", HELD_BACK, ranks=4),
    case("tp", "Tensor parallelism", FORWARD),
    case("sp", "Sequence parallelism", NORMS, heavy=False),
    case("cp", "Context parallelism", POSITIONS, MASK, heavy=False),
    case("ep", "Expert parallelism", EXPERTS, model="moe", heavy=False),
    case("pp", "Pipeline", LOST),
    case("fsdp-tp", "FSDP2 with tensor parallelism", NOISY, ranks=4, options=ONE_GRADIENT),
    case("tp-pp", "Pipeline with tensor parallelism", UNTIED, ranks=4),
)
