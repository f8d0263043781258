from tests.frameworks.comparison import ComparisonCase, Job, PlantedFault
from tests.frameworks.comparisons.deepspeed import RATE, UNSCALED

STALE = PlantedFault("stale", "backward", 2, what="The gradient buffer is not cleared")
UNREDUCED = PlantedFault(
    "unreduced", "unreduced_gradients", 1, what="Replicas do not reduce their gradients"
)
LATE_LOAD = PlantedFault(
    "late_load",
    "fresh_weights",
    0,
    "embedding.position_embeddings.weight",
    what="Weights are loaded after the masters are made",
)
UNMARKED = PlantedFault(
    "unmarked", "unreduced_gradients", 1, what="The norms' gradients are not summed"
)


def job(options, ranks):
    return Job(f"megatron_gpt.py --overflow 0 {options}", ranks, "megatron", ("megatron.core",))


def case(name, strategy, options, ranks, *faults):
    jobs = job("--plain 1", 1), job(options, ranks)
    return ComparisonCase(f"megatron-{name}", "Megatron-Core", strategy, *jobs, faults)


CASES = (
    case("mixed-bf16", "Mixed precision, bf16", "--precision bf16", 2, UNREDUCED),
    case(
        "mixed-fp16-tp2",
        "Mixed precision, fp16, tensor parallel",
        "--precision fp16 --tp 2",
        2,
        UNSCALED,
    ),
    case("sharded-fp32", "Distributed optimizer, fp32", "--sharded 1 --overlap 1", 2, RATE, STALE),
    case(
        "sharded-bf16-tp2",
        "Distributed optimizer, bf16, tensor parallel",
        "--sharded 1 --precision bf16 --tp 2",
        4,
        LATE_LOAD,
    ),
    case(
        "sharded-fp16-pp2",
        "Distributed optimizer, fp16, pipeline",
        "--sharded 1 --precision fp16 --pp 2",
        4,
        RATE,
    ),
    case("sequence", "Sequence parallelism", "--tp 2 --sequence 1", 2, UNMARKED),
)
