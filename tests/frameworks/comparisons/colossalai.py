from tests.frameworks.case import torchrun
from tests.frameworks.comparison import ComparisonCase, Job, PlantedFault
from tests.frameworks.comparisons.deepspeed import BACKWARD, LATE_LOAD, RATE, UNCLIPPED


def booster(name, strategy, options, *faults, ranks=2):
    job = Job(f"colossalai_zero.py {options}", environment="colossalai", launcher=torchrun(ranks))
    reference = Job("tagger.py", environment="colossalai", launcher="python")
    return ComparisonCase(f"colossalai-{name}", "ColossalAI", strategy, reference, job, faults)


def legacy(command, ranks=2):
    launcher = torchrun(ranks) if ranks > 1 else "python"
    return Job(command, environment="colossalai_legacy", launcher=launcher)


def sharded(split, fault):
    script, strategy = "legacy_vit_sharded.py", f"ColoParameter by {split}, fp32"
    jobs = legacy(script, ranks=1), legacy(f"{script} --split {split}")
    return ComparisonCase(f"colossalai-{split}", "ColossalAI 0.2.8", strategy, *jobs, (fault,))


PIPELINE = ComparisonCase(
    "colossalai-pipelinable",
    "ColossalAI 0.2.8",
    "PipelinableContext, fp32",
    legacy("legacy_resnet.py"),
    legacy("legacy_resnet.py --stages 2"),
    (
        PlantedFault(
            "dropped", "fresh_weights", 0, "conv1.weight", what="The stages are built anew"
        ),
    ),
)
ROWS = sharded("rows", PlantedFault("partial", "forward", 1, what="Outputs are not all-reduced"))
COLUMNS = sharded(
    "columns",
    PlantedFault(
        "unreduced", "backward", 1, "head.norm.bias", what="An input's gradient is not all-reduced"
    ),
)

CASES = (
    booster("zero1", "ZeRO 1, fp32", "--stage 1 --precision fp32", RATE),
    booster("zero2", "ZeRO 2, bf16", "--stage 2", LATE_LOAD),
    booster("gemini", "Gemini, fp16", "--stage 3 --precision fp16", UNCLIPPED),
    booster(
        "gemini-replicas", "Gemini with replicas, bf16", "--stage 3 --replicas 2", BACKWARD, ranks=4
    ),
    PIPELINE,
    ROWS,
    COLUMNS,
)
