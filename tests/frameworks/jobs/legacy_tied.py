"""The tagger in `colossalai.legacy` of a late release: two stages that share its embedding."""

import booster_on_cpu  # noqa: F401
import cuda_on_cpu  # noqa: F401
import tagger
import torch
import witness
from colossalai import legacy
from colossalai.legacy.amp import AMP_TYPE
from colossalai.legacy.nn.layer.wrapper import PipelineSharedModuleWrapper

options = witness.options()
fp16 = {"mode": AMP_TYPE.NAIVE, "initial_scale": 2**8}
config = {"parallel": {"pipeline": 2}, "fp16": fp16, "clip_grad_norm": 0.5, "NUM_MICRO_BATCHES": 2}
legacy.launch_from_torch(config, verbose=False)
rank, whole = torch.distributed.get_rank(), tagger.Tagger()
layers = [whole.words, whole.blocks[0]] if rank == 0 else [whole.blocks[1], whole.head]
model = torch.nn.Sequential(*layers)
del whole
PipelineSharedModuleWrapper([0, 1]).register_module(layers[-rank])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
engine, *_ = legacy.initialize(model, optimizer, tagger.loss_of, verbose=False)

for step in range(1, witness.STEPS + 1):
    engine.zero_grad()
    *_, loss = engine.execute_schedule(iter(tagger.batches(step)), return_output_label=False)
    if options.fault == "untie" and step == witness.FAULT_STEP:
        engine._gradient_handlers.clear()
    _, norm = engine.step()
    witness.report(rank, step, grad_norm=norm, **{"loss": loss} if rank else {})
torch.distributed.barrier()
