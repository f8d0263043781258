from tests.frameworks.case import Case, Fault

NAMES = ("tok_embeddings.weight", "layers.1.attention_norm.weight", "norm.weight")


def llama(name, layout, options, *faults):
    job = f"torchtitan_llama.py {options}"
    return Case(f"torchtitan-{name}", job, NAMES, faults, "torchtitan", layout=layout)


CASES = (
    llama("fsdp", "dp2", "--shards 2"),
    llama("replicated", "dp2", "--replicas 2", Fault(parameter="norm.weight")),
    llama("tp2", "tp2", "--tp 2"),
)
