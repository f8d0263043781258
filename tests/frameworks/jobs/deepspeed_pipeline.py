"""DeepSpeed's pipeline engine, with a layer that is tied across its two stages."""

import json

import deepspeed
import torch
import witness
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from tiny import batch
from torch import nn

options = witness.options(clip=0.0)
MICROBATCHES = 2

deepspeed.init_distributed("gloo")
tied = TiedLayerSpec("ends", nn.Linear, 9, 9, bias=False)
layers = [tied, LayerSpec(nn.Tanh), LayerSpec(nn.Linear, 9, 9), LayerSpec(nn.Linear, 9, 9)]
model = PipelineModule(
    [*layers, LayerSpec(nn.Tanh), tied],
    num_stages=2,
    loss_fn=nn.functional.cross_entropy,
    partition_method="uniform",
    seed_layers=True,
)
config = {"train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": MICROBATCHES}
if options.clip:
    config["gradient_clipping"] = options.clip
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.01), config=config
)
if options.clip:
    clip = engine.clip_fp32_gradients

    def tell_and_clip():
        print(json.dumps({name: p.grad.norm().item() for name, p in model.named_parameters()}))
        clip()

    engine.clip_fp32_gradients = tell_and_clip

for step in range(1, witness.STEPS + 1):
    if options.fault and step == witness.FAULT_STEP:
        model.tied_comms.clear()
    loss = engine.train_batch(batch(0, MICROBATCHES * step + n) for n in range(MICROBATCHES))
    witness.report(engine.global_rank, step, **({"loss": loss} if engine.is_last_stage() else {}))
