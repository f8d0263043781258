from tests.frameworks.comparison import ComparisonCase, Job, PlantedFault
from tests.frameworks.comparisons.deepspeed import BACKWARD, FORWARD

OWN_NORM = PlantedFault("own_norm", "gradient_scale", 1, what="Each rank clips by its own norm")
UNREDUCED = PlantedFault(
    "unreduced", "unreduced_gradients", 1, what="Replicas do not reduce their gradients"
)


def case(name, strategy, options, *faults, ranks=2, both="", heavy=True):
    job = Job(f"fsdp1_tagger.py {options} {both}", ranks)
    reference = Job(f"tagger.py --grouped {'--original 1' in options:d} {both}")
    return ComparisonCase(f"fsdp1-{name}", "FSDP1", strategy, reference, job, faults, heavy=heavy)


CASES = (
    case("flat", "Flat parameters", "", OWN_NORM, heavy=False),
    case("flat-bf16", "Flat parameters, bf16", "--precision bf16", FORWARD),
    case("original", "Original parameters", "--original 1", BACKWARD, both="--frozen 1"),
    case("unsharded", "Flat parameters, not sharded", "--strategy NO_SHARD", BACKWARD),
    case("hybrid", "Hybrid sharding", "--strategy HYBRID_SHARD --original 1", UNREDUCED, ranks=4),
)
