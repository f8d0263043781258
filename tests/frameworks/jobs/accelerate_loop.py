"""Accelerate's usual loop, with gradient accumulation, clipping, a tracker and a checkpoint."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset
from witness import FAULT_RANK, FAULT_STEP, STEPS, options, report

ACCUMULATE, BATCH, OVERFLOW_STEP = 2, 4, 3
OPTIONS = options(logger="")
loggers = ["tensorboard"]
if OPTIONS.logger == "tracker":
    from tracker.integrations.accelerate import Tracker

    loggers.append(Tracker(project="shapes"))

accelerator = Accelerator(
    cpu=True, gradient_accumulation_steps=ACCUMULATE, log_with=loggers, project_dir="out"
)
# For fp16 it makes this itself, but only on a GPU.
accelerator.scaler = torch.amp.GradScaler("cpu")
accelerator.init_trackers("loops", config={"lr": 0.01, "width": 16})
set_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
inputs = torch.randn(STEPS * ACCUMULATE * BATCH * accelerator.num_processes, 8)
loader = DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), batch_size=BATCH)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

rank, step, total = accelerator.process_index, 1, 0.0
for batch, labels in loader:
    with accelerator.accumulate(model):
        loss = torch.nn.functional.cross_entropy(model(batch), labels)
        total += loss.item() / ACCUMULATE
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            gradient = accelerator.unwrap_model(model)[2].weight.grad
            if step == OVERFLOW_STEP:
                gradient.fill_(float("inf"))
            if (OPTIONS.fault, rank, step) == ("drift", FAULT_RANK, FAULT_STEP):
                gradient.neg_()
            norm = accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        report(rank, step, loss=total, grad_norm=norm, overflow=optimizer.step_was_skipped)
        accelerator.log({"train_loss": total, "gradient": {"norm": norm.item()}}, step=step)
        if step == STEPS // 2:
            accelerator.save_state("checkpoint")
        step, total = step + 1, 0.0
accelerator.end_training()
