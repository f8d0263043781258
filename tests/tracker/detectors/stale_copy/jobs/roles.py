"""Some processes train and others only generate. The arguments: how they meet, and the fault."""

import copy
import multiprocessing
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

STEPS = 24
WAY, FAULT = sys.argv[1:]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def update(model, optimizer):
    x = torch.randn(16, 8)
    optimizer.zero_grad()
    (model(x) - x[:, :4]).square().mean().backward()
    optimizer.step()


def broadcasts():
    """Ranks 0-1 train under DDP, and the others receive straight into their parameters."""
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), build()
    trainers, optimizer = dist.new_group([0, 1]), torch.optim.Adam(model.parameters(), lr=1e-2)
    ddp = nn.parallel.DistributedDataParallel(model, process_group=trainers) if rank < 2 else None
    snapshot = copy.deepcopy(list(model.parameters()))
    torch.manual_seed(rank)
    for _ in range(STEPS):
        for parameter in snapshot if FAULT == "snapshot" and rank < 2 else model.parameters():
            dist.broadcast(parameter.data, 0)
        if ddp is None:
            with torch.no_grad():
                model(torch.randn(4, 8))
        dist.barrier()
        if ddp is not None:
            update(ddp, optimizer)
    del ddp
    dist.barrier()
    dist.destroy_process_group()


def sharded():
    """Each rank holds a shard of the trained model, and a whole copy in bfloat16."""
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model, whole = fully_shard(build()), build().bfloat16()
    average = fully_shard(build())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    torch.manual_seed(dist.get_rank())
    for _ in range(STEPS):
        state = {name: value.full_tensor() for name, value in model.state_dict().items()}
        if FAULT == "skip":
            del state["2.weight"]
        whole.load_state_dict(state, strict=False)
        with torch.no_grad():
            average.reshard()
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
            whole(torch.randn(4, 8).bfloat16())
            average(torch.randn(4, 8))
        update(model, optimizer)
    dist.barrier()
    dist.destroy_process_group()


def act(model, weights, results):
    while (message := weights.get()) is not None:
        if message:
            model.load_state_dict({name: torch.tensor(value) for name, value in message.items()})
        with torch.inference_mode():
            results.put(model(torch.randn(4, 8)).sum().item())


def actors():
    """Two processes with no group get weights through queues, three steps late."""
    context, model = multiprocessing.get_context("fork"), build()
    queues, results = [context.SimpleQueue() for _ in range(2)], context.SimpleQueue()
    children = [context.Process(target=act, args=(model, one, results)) for one in queues]
    for child in children:
        child.start()
    optimizer, states = torch.optim.Adam(model.parameters(), lr=1e-2), []
    for step in range(1, STEPS + 1):
        states.append({name: value.tolist() for name, value in model.state_dict().items()})
        for number, queue in enumerate(queues):
            is_skipped = (FAULT == "stops" and step > 10) or (FAULT == "left_out" and number)
            queue.put({} if is_skipped else states[max(0, step - 4)])
            results.get()
        update(model, optimizer)
    for queue, child in zip(queues, children, strict=True):
        queue.put(None)
        child.join()


def takes_turns():
    """Rank 0 trains on what rank 1 generates. The fault comes in step 7."""
    dist.init_process_group("gloo")
    model, x = build(), torch.randn(4, 8)
    optimizer = None if dist.get_rank() else torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(1, 9):
        dist.barrier()
        if optimizer:
            dist.recv(x, 1)
            update(model, optimizer)
            continue
        fault = FAULT if step == 7 else None
        end = time.monotonic() + (12 if fault == "long" else 0)
        with torch.no_grad():
            model(x)
            while time.monotonic() < end:
                time.sleep(0.05)
                model(x)
        if fault == "raises":
            raise MemoryError("no room for the cache")
        (dist.recv if fault == "receives" else dist.send)(x, 0)
    dist.barrier()
    dist.destroy_process_group()


globals()[WAY]()
