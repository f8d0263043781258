from tests.frameworks.comparison import ComparisonCase, Job, PlantedFault
from tests.frameworks.comparisons.deepspeed import RATE, UNSCALED
from tests.frameworks.jobs.witness import FAULT_STEP

STALE = PlantedFault("stale", "backward", 2)
UNREDUCED = PlantedFault("unreduced", "unreduced_gradients", 1)
LATE_LOAD = PlantedFault("late_load", "fresh_weights", 0, "embedding.word_embeddings.weight")
UNMARKED = PlantedFault("unmarked", "unreduced_gradients", 1)
DRIFT = PlantedFault("drift", "backward", FAULT_STEP, "decoder.final_layernorm.bias")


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
        DRIFT,
    ),
    case("sequence", "Sequence parallelism", "--tp 2 --sequence 1", 2, UNMARKED),
)
