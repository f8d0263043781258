"""A job that calls on most of the probe, with some of the probe's methods made to raise.

Its argument is JSON: "Class.method" with the number of the first call that fails. Without one the
job runs bare.
"""

import atexit
import functools
import hashlib
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

calls = Counter()


def sabotage(kind, name, first):
    original, key = getattr(kind, name), f"{kind.__name__}.{name}"

    @functools.wraps(original)
    def method(*args, **kwargs):
        calls[key] += 1
        if first and calls[key] >= first:
            raise RuntimeError(f"sabotaged {key}")
        return original(*args, **kwargs)

    setattr(kind, name, method)


def record(failing):
    from tracker.runners.probe import startup as assembly

    kinds = {kind.__name__: kind for kind in assembly.INSTRUMENTS}
    for key, first in failing.items():
        kind, name = key.split(".")
        sabotage(kinds[kind], name, first)
    folder = max(Path(os.environ["TRACKER_DIR"], "runs").iterdir())
    os.environ["TRACKER_RUN_FOLDER"] = str(folder)
    if os.environ["RANK"] == "0":
        atexit.register(lambda: (folder / "calls.json").write_text(json.dumps(calls)))
    assembly.install(str(folder))


if len(sys.argv) > 1:
    record(json.loads(sys.argv[1]))
    from tracker import log
else:
    log = len

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 3))
net = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
torch.manual_seed(1 + rank)
samples = TensorDataset(torch.randn(20, 4), torch.randint(3, (20,)))
checkpoint = f"checkpoint-{rank}.pt"
for step, (inputs, labels) in enumerate(DataLoader(samples, batch_size=4), 1):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(net(inputs), labels)
    scaler.scale(loss * (1e39 if step == 4 else 1)).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    dist.all_reduce(loss.detach())
    log({"loss": loss})
    print("job: step", step, loss.item(), flush=True)
    if step == 2:
        torch.save(model.state_dict(), checkpoint)
        model.load_state_dict(torch.load(checkpoint))
        (dist.recv if rank else dist.send)(torch.zeros(1), 1 - rank)
        if (child := os.fork()) == 0:
            os.write(1, b"job: forked\n")
            os.kill(os.getpid(), 9)
        os.waitpid(child, 0)
state = [one.tolist() for one in (*model.parameters(), torch.get_rng_state())]
print("job:", hashlib.sha256(repr(state).encode()).hexdigest(), flush=True)

# Neither rank leaves while the other may still read from it.
Path(f"done-{os.environ['MASTER_PORT']}-{rank}").touch()
while not Path(f"done-{os.environ['MASTER_PORT']}-{1 - rank}").exists():
    time.sleep(0.01)
sys.exit(7 * rank)
