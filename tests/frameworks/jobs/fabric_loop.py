"""Lightning Fabric's usual loop, which wraps both the model and the optimizer."""

import torch
import witness
from lightning_fabric import Fabric
from tiny import Classifier, batch

options = witness.options()
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
plain = Classifier()
model, optimizer = fabric.setup(plain, torch.optim.AdamW(plain.parameters(), lr=0.01))

for step in range(1, witness.STEPS + 1):
    optimizer.zero_grad()
    loss = model(*batch(fabric.global_rank, step))
    fabric.backward(loss)
    if options.fault and (fabric.global_rank, step) == (witness.FAULT_RANK, witness.FAULT_STEP):
        plain.head.bias.grad += 1
    norm = fabric.clip_gradients(model, optimizer, max_norm=0.5)
    optimizer.step()
    witness.report(fabric.global_rank, step, loss=loss.item(), grad_norm=norm, job_step=step)
fabric.save("final.ckpt", {"model": model, "optimizer": optimizer})
