from tests.frameworks.case import REPLICATED, SHARDED, TIED, Case, Fault

NAMES = ("embedding.word_embeddings.weight", "decoder.layers.0.mlp.linear_fc1.weight")
DRIFT = Fault(parameter="decoder.final_layernorm.bias")
UNTIE = Fault("untie", "tied_weight_desync", parameter="output_layer.weight")


def gpt(name, layout, options, *faults):
    job = f"megatron_gpt.py {options}"
    reasons = {"tp2": (SHARDED,), "dp2": (REPLICATED,), "pp2": (TIED,)}[layout]
    return Case(f"megatron-{name}", job, NAMES, faults, "megatron", layout=layout, reasons=reasons)


CASES = (
    gpt("tp2", "tp2", "--tp 2 --precision fp16", DRIFT),
    gpt("pp2", "pp2", "--pp 2 --precision bf16", UNTIE),
    gpt("sharded", "dp2", "--sharded 1 --precision bf16"),
    gpt("overlapped", "dp2", "--sharded 1 --overlap 1"),
)
