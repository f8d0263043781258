"""A ViT in the engine of ColossalAI 0.2.8: 1D tensor parallelism, a pipeline, fp16 and clipping.

The last stage overflows at `--overflow`. The faults `shape` and `overflow` take back what its
maintainers fixed in 2022 and 2023.
"""

import legacy_on_cpu
import torch
import vit
import witness

# isort: split
import colossalai
from colossalai.amp import AMP_TYPE
from colossalai.context import ParallelMode
from colossalai.core import global_context as gpc
from colossalai.nn import CrossEntropyLoss, Linear1D_Col, Linear1D_Row
from colossalai.pipeline.pipelinable import PipelinableContext

options = witness.options(tp=2, steps=witness.STEPS, overflow=3)
MICROBATCHES, STAGES = 2, 2
legacy_on_cpu.launch(
    parallel={"pipeline": STAGES, "tensor": {"mode": "1d", "size": options.tp}},
    fp16={"mode": AMP_TYPE.NAIVE, "initial_scale": 2**8, "hysteresis": 1},
    clip_grad_norm=1.0,
    NUM_MICRO_BATCHES=MICROBATCHES,
    TENSOR_SHAPE=(vit.BATCH // MICROBATCHES, vit.TOKENS, vit.WIDTH),
)
rank, stage = gpc.get_global_rank(), gpc.get_local_rank(ParallelMode.PIPELINE)
with PipelinableContext("uniform") as pipelinable:
    vit.ViT(Linear1D_Col, Linear1D_Row)
pipelinable.to_layer_list()
model = pipelinable.partition(1, STAGES, stage)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
engine, *_ = colossalai.initialize(model, optimizer, CrossEntropyLoss(), verbose=False)
fp16 = engine.optimizer.optim

if options.fault == "shape":
    # The receiver takes anything but a `torch.Size` for a list of shapes.
    engine.schedule.tensor_shape = tuple(engine.schedule.tensor_shape)
elif options.fault == "overflow":
    # The flag was reduced over the data-parallel group twice, and an overflow ended the step.
    fp16._mp_process_group, clip = fp16._dp_process_group, fp16.clip_grad_norm
    fp16.clip_grad_norm = lambda limit: None if fp16._found_overflow.item() else clip(limit)

engine.train()
for step in range(1, options.steps + 1):
    engine.zero_grad()
    batch = vit.batch(1000 * gpc.get_local_rank(ParallelMode.DATA) + step)
    *_, loss = engine.execute_schedule(iter([batch]), return_output_label=False)
    last = [*model.parameters()][-1]
    if step == options.overflow and loss is not None:
        last.grad.fill_(float("inf"))
    if options.fault == "unreduced" and step == witness.FAULT_STEP:
        engine._gradient_handlers.clear()
    own = {"loss_scale": fp16.loss_scale} | ({} if loss is None else {"loss": loss})
    stepped, norm = engine.step()
    witness.report(rank, step, overflow=not stepped, **own, **{"grad_norm": norm} if norm else {})
torch.distributed.barrier()
