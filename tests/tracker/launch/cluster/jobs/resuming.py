"""DDP training that resumes from its checkpoint. Files in the working folder steer it."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=30, help="at least; and until `--until` exists")
parser.add_argument("--until", type=Path, default=Path())
parser.add_argument("--pause", type=float, default=0.0)
parser.add_argument("--crash-at", type=int, nargs="*", default=[], help="once each")
parser.add_argument("--wait-at", type=int, nargs="*", default=[], help="once each, to be ended")
parser.add_argument("--hang-when", type=Path)
options = parser.parse_args()

if "RANK" in os.environ:
    # A restarted torchrun keeps its store, and gloo would find the last start's addresses in it.
    store, rank, size = next(dist.rendezvous("env://"))
    start = len(list(Path().glob("passed-*")))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(start), store), rank=rank, world_size=size
    )
else:
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    meeting = Path(f"meeting-{os.environ['SLURM_STEP_ID']}-{os.getenv('SLURM_RESTART_COUNT')}")
    dist.init_process_group("gloo", meeting.absolute().as_uri(), rank=rank, world_size=size)
is_last = rank == size - 1

torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
step = 0
if os.path.exists("checkpoint.pt"):
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
wrapped = torch.nn.parallel.DistributedDataParallel(model)


def agreed(condition):
    flag = torch.tensor(float(condition))
    dist.all_reduce(flag)
    return bool(flag)


while step < options.steps or not agreed(options.until.exists()):
    step += 1
    if options.hang_when and agreed(options.hang_when.exists()) and is_last:
        time.sleep(3600)  # the last rank stays behind
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * size + rank))
    loss = (wrapped(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with open(f"losses-{rank}.txt", "a") as file:
        print(step, loss.item(), file=file)
    if step % 5 == 0 and rank == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, "draft.pt")
        os.replace("draft.pt", "checkpoint.pt")
    marker = Path(f"passed-{step}")
    if step in (*options.crash_at, *options.wait_at):
        is_new = agreed(not marker.exists())
        if is_new and is_last:
            marker.touch()
            if step in options.crash_at:
                raise RuntimeError("this rank gives up")
        if is_new and step in options.wait_at:
            time.sleep(3600)
    time.sleep(options.pause)
dist.destroy_process_group()
