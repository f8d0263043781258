"""The job whose runs make a sample. It writes each kind of record that users keep."""

import sys
import time

import torch
import torch.distributed as dist

import tracker

fault = sys.argv[1]
dist.init_process_group("gloo")
rank = dist.get_rank()
tracker.init(project="sample", config={"lr": 0.1, "model": {"width": 3}})
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
torch.manual_seed(rank)
tracker.define_metric("eval*", step_metric="loss")
for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=2), 1):
    if (rank, step, fault) == (1, 4, "hang"):
        time.sleep(3600)
    if (rank, step, fault) == (1, 4, "crash"):
        raise ValueError("a bad batch")
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    scaler.scale(loss * (torch.inf if step == 5 else 1)).backward()
    if (rank, step, fault) == (1, 4, "drift"):
        model.module.bias.grad += 8
    scaler.step(optimizer)
    scaler.update()
    tracker.log({"loss": loss, "eval": {"größe": float("nan")}})
    print("step", step)
if rank == 0:
    torch.save(model.module.state_dict(), "final.pt")
    picture = tracker.Image(torch.eye(4), caption="identity")
    tracker.log({"picture": picture, "weights": model.module.weight, "remark": "=1+1"})
    tracker.log({"answers": tracker.Table(["prompt", "reward"], [["2+2", 0.5]])})
    tracker.log({"tone": tracker.Audio([0.0, 0.5], sample_rate=8000)})
    tracker.alert("Done", "All steps are made.")
    tracker.save("final.pt", policy="now")
    for number in range(2100 if fault == "drift" else 0):  # enough to be compressed and sealed
        tracker.log(dict.fromkeys("abcde", number % 7))
dist.destroy_process_group()
