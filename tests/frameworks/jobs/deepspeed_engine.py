"""DeepSpeed's usual loop: two parameter groups, accumulation, clipping and a checkpoint."""

import deepspeed
import torch
import witness
from tiny import Classifier, batch

options = witness.options(stage=0, precision="fp32", resume="")
ACCUMULATED = 2
OVERFLOW_STEP = 3

torch.manual_seed(0)
# DeepSpeed refuses fp16 on a CPU that is slow at it.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
deepspeed.init_distributed("gloo")
model = Classifier()
groups = [
    {"params": list(model.blocks.parameters())},
    {"params": list(model.head.parameters()), "lr": 0.02},
]
config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": ACCUMULATED,
    "gradient_clipping": 0.5,
    "zero_optimization": {"stage": options.stage, "stage3_param_persistence_threshold": 20},
    "bf16": {"enabled": options.precision == "bf16"},
    "fp16": {"enabled": options.precision == "fp16", "initial_scale_power": 8, "hysteresis": 1},
}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config
)
if options.resume:
    engine.load_checkpoint(options.resume)
rank, dtype = engine.global_rank, next(model.parameters()).dtype

for step in range(1, witness.STEPS + 1):
    faulty = rank == witness.FAULT_RANK and step >= witness.FAULT_STEP
    if faulty and options.fault == "rate":
        engine.optimizer.param_groups[0]["lr"] = 0.1
    if faulty and options.fault == "drift":
        model.head.bias.data += 0.1
    total = 0.0
    for part in range(ACCUMULATED):
        loss = engine(*batch(rank, ACCUMULATED * step + part, dtype))
        if options.precision == "fp16" and step == OVERFLOW_STEP and rank == 0:
            loss = loss * 1e6
        total += loss.item() / ACCUMULATED
        engine.backward(loss)
        engine.step()
    own = {"loss": total, "lr": engine.get_lr()[0], "job_step": engine.global_steps}
    if options.precision == "fp16":
        own["overflow"] = not engine.was_step_applied()
    if engine.was_step_applied() and engine.get_global_grad_norm():
        own["grad_norm"] = engine.get_global_grad_norm()
        if (options.stage, options.precision) == (0, "fp16"):  # there it is the scaled gradients'
            own["grad_norm"] /= engine.optimizer.loss_scale
    witness.report(rank, step, **own)
engine.save_checkpoint("checkpoint")
