from tests.frameworks.case import Case, Fault

NAMES = ("blocks.0.weight", "blocks.1.bias", "head.weight", "head.bias")
DRIFT = Fault(parameter="head.bias")
# ZeRO's all-gather mends a drift, and spreads a partition that was updated by another rule.
RATE = Fault("rate", "hyperparameter_desync", parameter="blocks.0.weight")


def zero(stage, precision, *faults):
    job = f"deepspeed_engine.py --stage {stage} --precision {precision}"
    name = f"deepspeed-zero{stage}-{precision}"
    launcher, two_cpus = "deepspeed --master_port {port}", {"LOCAL_SIZE": "2"}
    return Case(name, job, NAMES, faults, "deepspeed", launcher, layout="dp2", variables=two_cpus)


CASES = (
    zero(0, "fp32", DRIFT),
    zero(0, "fp16"),
    zero(1, "fp16", RATE),
    zero(2, "bf16", RATE),
    zero(3, "fp16", RATE),
)
