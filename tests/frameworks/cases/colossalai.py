from tests.frameworks.case import FLAT, REPLICATED, SHARDED, TIED, Case, Fault, torchrun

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


def zero(name, options, reason):
    names, fault = ("words.weight", "blocks.1.up.weight"), Fault("rate", "hyperparameter_desync")
    job, expected = f"colossalai_zero.py {options}", {"layout": "dp2", "reasons": (reason,)}
    return Case(f"colossalai-{name}", job, names, (fault,), "colossalai", **expected)


CASES = (
    zero("zero2", "--stage 2 --precision fp16 --overflow 3", REPLICATED),
    zero("gemini", "--stage 3 --precision fp16 --overflow 3", FLAT),
    Case(
        "colossalai-legacy",
        "legacy_vit_pipeline.py --tp 1",
        ("_module_list.0.token", "_module_list.1.classify.weight"),
        (Fault("unreduced", parameter="_module_list.1.norm1.bias"),),
        "colossalai_legacy",
        torchrun(4),
        ranks=4,
        layout="dp2 × pp2",
        reasons=(REPLICATED,),
    ),
    Case(
        "colossalai-colo-ddp",
        "legacy_vit_sharded.py --split columns",
        ("patches.token", "blocks.0.up.weight"),
        (Fault(parameter="blocks.0.up.weight"),),
        "colossalai_legacy",
        torchrun(4),
        ranks=4,
        layout="dp2 × tp2",
        reasons=(REPLICATED, SHARDED),
    ),
    Case(
        "colossalai-legacy-tied",
        "legacy_tied.py",
        ("0.weight", "1.weight"),
        (Fault("untie", "tied_weight_desync", rank=None, parameter="0.weight"),),
        "colossalai",
        layout="pp2",
        reasons=(TIED,),
    ),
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
