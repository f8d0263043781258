"""Fine-tunes distilgpt2, and prints each parameter's norms as worked out from whole tensors."""

import json
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, STEPS, TOKENS = "distilbert/distilgpt2", 3, 24

strategy, tuning = sys.argv[1:]
dist.init_process_group("gloo")
torch.manual_seed(0)
tokens = AutoTokenizer.from_pretrained(MODEL)(topics["types"][:4000], verbose=False).input_ids
batches = torch.tensor(tokens).unfold(0, TOKENS, TOKENS)[dist.get_rank() :: 2]
model = wrapped = AutoModelForCausalLM.from_pretrained(MODEL).train()
blocks = model.transformer.h
if tuning == "lora":
    model = wrapped = get_peft_model(model, LoraConfig(r=8, fan_in_fan_out=True))
if strategy == "ddp":
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
else:
    mesh = init_device_mesh("cpu", (2,))
    for part in (*blocks, model):
        fully_shard(part, mesh=mesh)
trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
optimizer = torch.optim.AdamW(trained.values(), lr=5e-5)


def whole(tensor):
    return (tensor.full_tensor() if strategy == "fsdp2" else tensor).detach()


def norm(tensor):
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()


for batch in batches[:STEPS, None]:
    optimizer.zero_grad()
    wrapped(input_ids=batch, labels=batch).loss.backward()
    gradients = {name: norm(whole(one.grad)) for name, one in trained.items()}
    before = {name: whole(one).clone() for name, one in trained.items()}
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    norms = {
        name: [gradients[name], norm(whole(trained[name]) - old), norm(old)]
        for name, old in before.items()
    }
    print("norms", json.dumps(norms))
dist.destroy_process_group()
