"""A job that keeps its own record of each step, and is killed according to a plan.

The plan is JSON. `ranks`: how many train with DDP, or 0 for one process that only logs values.
`attempts`: for each start, the `steps` to take, the `rank` that dies, and after which step it kills
the `supervisor` or `all` that are left. `gates`: by step, a file to wait for before taking it.
"""

import atexit
import contextlib
import itertools
import json
import os
import random
import signal
import sys
import time

import tracker
from tests.support.fuses import die_after

RECORD, PLAN, SUPERVISOR = sys.argv[1], json.loads(sys.argv[2]), os.getppid()


def note(state, row):
    with open(RECORD, "a") as file:
        file.write(json.dumps([state, *row]) + "\n")


@contextlib.contextmanager
def witnessed(*rows):
    for row in rows:
        note("begun", row)
    yield
    for row in rows:
        note("done", row)


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.05)


def work(attempt, rank, train):
    tracker.init()
    is_doomed = "rank" in attempt
    for step in itertools.count(1) if is_doomed else range(1, attempt["steps"] + 1):
        if gate := PLAN.get("gates", {}).get(str(step)):
            wait_for(gate)
        if is_doomed and (rank, step) == (attempt["rank"], attempt["steps"]):
            die_after(attempt["cpu_seconds"])
        value = train(step)
        with witnessed(["metric", rank, step, value]):
            tracker.log({"value": value}, step=step)
        with witnessed(["line", rank, step, value]):
            sys.stdout.write(json.dumps(["line", rank, step, value]) + "\n")
            sys.stdout.flush()
        if rank == 0 and step == attempt.get("supervisor"):
            os.kill(SUPERVISOR, signal.SIGKILL)
        if rank == 0 and step == attempt.get("all"):
            assert os.getpgrp() == SUPERVISOR
            os.killpg(SUPERVISOR, signal.SIGKILL)


def be_rank(number, attempt, rank):
    size, meeting = PLAN["ranks"], f"{RECORD}.{number}"
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), TORCHELASTIC_RESTART_COUNT=str(number))
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)
    torch.manual_seed(number * size + rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(step):
        optimizer.zero_grad()
        loss = (model(torch.randn(8, 4)) - torch.randn(8, 1)).square().mean()
        loss.backward()
        with witnessed(["step", rank, step, loss.item()], ["checksums", rank, step, 2]):
            optimizer.step()
        return loss.item()

    work(attempt, rank, train)
    atexit._run_exitfuncs()
    # A rank that closes its sockets early could fail a peer that is still reading from them.
    open(f"{meeting}.{rank}", "w").close()
    for other in range(size):
        wait_for(f"{meeting}.{other}")
    os._exit(0)


def launch(number, attempt):
    """As torchrun does, but for the price of one import of torch. Whether all ranks succeeded."""
    alive = set()
    for rank in range(PLAN["ranks"]):
        if not (pid := os.fork()):
            be_rank(number, attempt, rank)
        alive.add(pid)
    has_failed = False
    while alive:
        pid, status = os.wait()
        alive.discard(pid)
        has_failed |= status != 0
        for other in alive if has_failed else ():
            os.kill(other, signal.SIGKILL)
    return not has_failed


if PLAN["ranks"]:
    import torch._dynamo

    for number, attempt in enumerate(PLAN["attempts"]):
        assert launch(number, attempt) == ("rank" not in attempt)
else:
    work(PLAN["attempts"][0], 0, lambda step: random.random())
