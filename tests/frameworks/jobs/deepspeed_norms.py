"""Trains under ZeRO, and prints each parameter's norms as DeepSpeed's own functions give them."""

import json
import sys

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from tiny import Classifier, batch

stage, precision = int(sys.argv[1]), sys.argv[2]
torch.manual_seed(0)
# DeepSpeed refuses fp16 on a CPU that is slow at it.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
# Its all-reduce through shared memory takes minutes to compile, and waits by spinning.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
model = Classifier()
config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 0.1,
    "zero_optimization": {"stage": stage, "sub_group_size": 100},
    "bf16": {"enabled": precision == "bf16"},
    "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8},
}
groups = [{"params": list(part.parameters())} for part in (model.blocks, model.head)]
optimizer = torch.optim.AdamW(groups, lr=1e-5)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
named, dtype = dict(model.named_parameters()), next(model.parameters()).dtype

for step in range(3):
    engine.backward(engine(*batch(engine.global_rank, step, dtype)))
    scale = engine.optimizer.loss_scale
    gradients = {name: safe_get_full_grad(one).norm().item() / scale for name, one in named.items()}
    before = {name: safe_get_full_fp32_param(one).clone() for name, one in named.items()}
    engine.step()
    after = {name: safe_get_full_fp32_param(one) for name, one in named.items()}
    norms = {
        name: [gradients[name], (after[name] - old).norm().item(), old.norm().item()]
        for name, old in before.items()
    }
    print("norms", json.dumps(norms))
