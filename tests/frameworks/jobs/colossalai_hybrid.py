"""GPT-2 under ColossalAI's hybrid-parallel plugin, which ties its embedding across the stages."""

import booster_on_cpu  # noqa: F401
import colossalai
import torch
import torch.distributed as dist
import witness
from colossalai.booster import Booster
from colossalai.booster.plugin import HybridParallelPlugin
from transformers import GPT2Config, GPT2LMHeadModel

options = witness.options(tp=1, pp=1, precision="fp32")
OVERFLOW_STEP = 3

colossalai.launch_from_torch(seed=0)
rank = dist.get_rank()
plugin = HybridParallelPlugin(
    tp_size=options.tp,
    pp_size=options.pp,
    num_microbatches=2 if options.pp > 1 else None,
    precision=options.precision,
    initial_scale=2**8,
    hysteresis=1,
    max_norm=0.5,
    overlap_p2p=False,
)
no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
config = GPT2Config(vocab_size=128, n_positions=8, n_embd=16, n_layer=2, n_head=2, **no_dropout)
plain = GPT2LMHeadModel(config)
booster = Booster(plugin=plugin)
model, optimizer, *_ = booster.boost(plain, torch.optim.AdamW(plain.parameters(), lr=0.01))
is_last = options.pp == 1 or plugin.stage_manager.is_last_stage()
scaler = getattr(optimizer, "mixed_precision", None) if options.precision == "fp16" else None

if options.fault == "overflow":
    # Each stage decides by itself, and those that go on wait in the all-reduce of the clipping.
    scaler.check_overflow = scaler.check_local_overflow

for step in range(1, witness.STEPS + 1):
    seed = 1000 * dist.get_rank(plugin.dp_group) + step
    tokens = torch.randint(128, (4, 8), generator=torch.Generator().manual_seed(seed))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    if options.fault == "untie" and step == witness.FAULT_STEP:
        model.shared_params.clear()
    if options.pp > 1:
        criterion = lambda outputs, inputs: outputs.loss  # noqa: E731
        loss = booster.execute_pipeline(iter([batch]), model, criterion, optimizer)["loss"]
    else:
        loss = model(**batch).loss
        booster.backward(loss, optimizer)
    overflows = witness.FAULT_STEP if options.fault == "overflow" else OVERFLOW_STEP
    if scaler and step == overflows and is_last:
        plain.transformer.ln_f.weight.grad.fill_(float("inf"))
    if options.fault == "drift" and (rank, step) == (witness.FAULT_RANK, witness.FAULT_STEP):
        plain.transformer.h[0].ln_1.bias.grad += 1.0
    scale = scaler.loss_scale if scaler else 1.0
    optimizer.step()
    optimizer.zero_grad()
    own = {"loss": loss} if is_last else {}
    if scaler:
        own["overflow"] = scaler.found_overflow
    if not own.get("overflow"):
        own["grad_norm"] = optimizer.get_grad_norm() / scale
    witness.report(rank, step, **own)
dist.barrier()
