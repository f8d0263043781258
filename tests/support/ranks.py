"""Short scripts for real ranks that wait for each other."""

import textwrap

PRELUDE = """\
import glob, os, signal, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(1 + rank)

def train(net):
    optimizer.zero_grad()
    net(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()

def logged(text, times=1):
    logs = glob.glob(os.path.join(os.environ["TRACKER_RUN_FOLDER"], "rank-*.jsonl"))
    return sum(open(log).read().count(text) for log in logs) >= times

def wait_until_logged(text, times=1):
    while not logged(text, times):
        time.sleep(0.1)
"""


def script(folder, body, joins=True):
    path = folder / "train.py"
    joining = 'dist.init_process_group("gloo")\n' if joins else ""
    path.write_text(PRELUDE + joining + textwrap.dedent(body))
    return path


def site(path, text):
    """The `file:line` of the one line of a script that holds this text."""
    (number,) = (n for n, line in enumerate(path.read_text().split("\n"), 1) if text in line)
    return f"{path.name}:{number}"


def of_kind(run, kind):
    return [finding for finding in run.findings if finding.kind == kind]


def has(kind):
    """For `until`."""
    return lambda run: bool(of_kind(run, kind))


def never(run):
    """For `until`, where the job fails by itself."""
    return False
