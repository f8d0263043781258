"""Train one process, and after step 5 do one thing more."""

import glob
import os
import sys
import time

import torch
from world import batch, keep_gpu_busy, network

device = torch.device("cuda")
model = network(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if sys.argv[1] == "fill":
    kept = torch.empty(39 << 30, dtype=torch.uint8, device=device)


def train(steps):
    for step in range(steps):
        inputs = batch(device, step)
        optimizer.zero_grad()
        keep_gpu_busy(0.05 if sys.argv[1] == "fork" else 0)
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()


train(5)
if sys.argv[1] == "fork":  # the child ends as a script does, and so frees what it can
    if (child := os.fork()) == 0:
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
elif sys.argv[1] == "stuck":
    keep_gpu_busy(3600)
elif sys.argv[1] == "await-verdict":
    while not glob.glob(os.path.join(os.environ["XDG_CACHE_HOME"], "tracker", "triton-????????")):
        time.sleep(0.1)
    time.sleep(1)
train(60)
print("loaded:", *(name for name in sys.modules if name.endswith("triton_kernels")))
