"""Trains for four steps, and after the second does the thing that its argument names."""

import copy
import hashlib
import io
import multiprocessing
import os
import pickle
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tracker


def train_another():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()


def log():
    tracker.log({"from_a_child": 1.0})


def both():
    log()
    train_another()


def forked(action, leave=sys.exit):
    if (pid := os.fork()) == 0:
        action()
        leave(0)
    assert os.waitpid(pid, 0)[1] == 0


def in_a_process(action):
    process = multiprocessing.get_context("fork").Process(target=action)
    process.start()
    process.join()
    assert process.exitcode == 0


def in_workers(action):
    list(DataLoader(range(2), num_workers=2, collate_fn=lambda batch: action() or batch))


def copies():
    import cloudpickle

    saved = io.BytesIO()
    torch.save(parts, saved)
    bound = [model.train, optimizer.step, scaler.step, model.load_state_dict]
    replaced = [sys.exit, os._exit, torch.save, torch.load, torch.autograd.backward]
    pickles = {
        "torch.save": saved.getvalue(),
        "pickle": pickle.dumps(parts),
        "deepcopy": pickle.dumps(copy.deepcopy(parts)),
        "cloudpickle": cloudpickle.dumps([parts, bound, replaced, sys.stdout.write]),
        "functions": pickle.dumps(replaced),
    }
    for name, content in pickles.items():
        assert b"tracker" not in content.replace(b"_growth_tracker", b""), name  # a scaler's
    cloudpickle.loads(pickles["cloudpickle"])
    for part in parts:  # a pickle names each tensor by its address
        print("attributes", sorted(vars(part)))
    print("bytes", len(pickles["torch.save"]))


WAYS = {
    "fork": lambda: forked(lambda: None),
    "fork that trains": lambda: forked(both),
    "fork and _exit": lambda: forked(both, os._exit),
    "fork twice": lambda: forked(lambda: forked(both)),
    "process that trains": lambda: in_a_process(both),
    "workers that log": lambda: in_workers(log),
    "workers that train": lambda: in_workers(train_another),
    "subprocess that trains": lambda: subprocess.run([sys.executable, __file__], check=True),
    "copies": copies,
}

if len(sys.argv) == 1:
    both()
    sys.exit()

torch.manual_seed(0)
model = net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    net = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(1 + dist.get_rank())
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
loader = DataLoader(TensorDataset(torch.randn(8, 4)), batch_size=2)
parts = [model, optimizer, scaler, loader]
for step, (batch,) in enumerate(loader, 1):
    optimizer.zero_grad()
    scaler.scale(net(batch).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    if step == 2:
        sys.stdout.flush()
        for way in sys.argv[1:]:
            WAYS[way]()
    print("step", step)
print(hashlib.sha256(repr([one.tolist() for one in model.parameters()]).encode()).hexdigest())
