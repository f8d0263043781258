from tests.frameworks.case import SHARDED, TIED, Case, Fault

NAMES = ("transformer.wte.weight", "transformer.h.1.attn.c_attn.weight", "transformer.ln_f.bias")


def hybrid(ranks, layout, options, *faults):
    launcher = f"colossalai run --nproc_per_node {ranks} --master_port {{port}}"
    name = f"colossalai-{layout.replace(' × ', '-')}"
    job = f"colossalai_hybrid.py {options}"
    # It adds up the losses of microbatches in their own dtype.
    tolerance = 1e-3 if "fp16" in options else Case.tolerance
    reasons = {"pp2": (TIED,), "tp2 × pp2": (TIED, SHARDED)}.get(layout, ())
    expected = {"layout": layout, "reasons": reasons, "tolerance": tolerance}
    return Case(name, job, NAMES, faults, "colossalai", launcher, ranks, **expected)


CASES = (
    hybrid(2, "dp2", "--precision bf16", Fault(parameter="transformer.h.0.ln_1.bias")),
    hybrid(
        2,
        "pp2",
        "--pp 2",
        Fault("untie", "tied_weight_desync", rank=None, parameter="lm_head.weight"),
    ),
    hybrid(
        4,
        "tp2 × pp2",
        "--tp 2 --pp 2 --precision fp16",
        Fault("overflow", "overflow_disagreement", rank=2, code=None),
    ),
)
