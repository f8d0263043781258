from tests.frameworks.case import FLAT, REPLICATED, Case, Fault

NAMES = ("blocks.0.weight", "blocks.1.bias", "head.weight", "head.bias")
DRIFT = Fault(parameter="head.bias")
# ZeRO's all-gather mends a drift, and spreads a partition that was updated by another rule.
RATE = Fault("rate", "hyperparameter_desync", parameter="blocks.0.weight")


def zero(stage, precision, *faults, **options):
    job = f"deepspeed_engine.py --stage {stage} --precision {precision}"
    name = f"deepspeed-zero{stage}-{precision}"
    options["reasons"] = (FLAT if stage == 3 else REPLICATED,)
    return Case(name, job, NAMES, faults, "deepspeed", layout="dp2", **options)


CASES = (
    zero(0, "fp32", DRIFT),
    zero(0, "fp16"),
    zero(1, "fp16"),
    zero(2, "bf16", RATE, launcher="deepspeed --master_port {port}", variables={"LOCAL_SIZE": "2"}),
    zero(3, "fp16", RATE),
    Case(
        "deepspeed-pipeline",
        "deepspeed_pipeline.py",
        ("tied_modules.ends.weight", "3.bias"),
        (Fault("untie", rank=None, parameter="tied_modules.ends.weight"),),
        "deepspeed",
        layout="pp2",
    ),
    Case(
        "deepspeed-transformers",
        "transformers_trainer.py --zero 3",
        ("transformer.wte.weight", "transformer.h.0.attn.c_attn.weight"),
        (),
        "deepspeed",
        reasons=(FLAT,),
        metrics=("loss", "eval_loss"),
    ),
)
