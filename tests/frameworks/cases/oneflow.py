from tests.frameworks.case import Case, Fault

JOB = "oneflow_language_model.py"
NAMES = ("embed.words.weight", "block.0.weight", "decoder.bias")
PRIVATELY = "-m tests.frameworks.jobs.private_network"


def launcher(ranks):
    return f"python {PRIVATELY} -m oneflow.distributed.launch --nproc_per_node {ranks}"


def case(strategy, layout, *faults, ranks=2):
    job = f"{JOB} --strategy {strategy}"
    return Case(
        f"oneflow-{strategy}", job, NAMES, faults, "oneflow", launcher(ranks), ranks, layout=layout
    )


CASES = (
    case(
        "ddp",
        "dp2",
        Fault(parameter="block.2.bias"),
        Fault("uncleared", "stale_gradients", step=2, parameter="decoder.bias"),
    ),
    case("global", "dp2 × tp2", Fault(parameter="block.2.bias"), ranks=4),
    case(
        "pipeline",
        "pp2",
        Fault("untied", "tied_weight_desync", step=1, parameter="decoder.weight"),
        Fault("misplaced", "crash", step=1, rank=None, parameter="embed.words.weight", code=1),
    ),
)
