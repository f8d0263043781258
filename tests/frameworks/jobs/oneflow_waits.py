"""Ranks of OneFlow that call each kind of collective. With `--fault`, rank 1 skips one of them."""

import time

import after_master  # noqa: F401
import oneflow as flow
from witness import FAULT_RANK, options

RANK, WHOLE, ROWS = flow.env.get_rank(), flow.sbp.broadcast, flow.sbp.split(0)
PAIR, ALL = flow.placement("cpu", [0, 1]), flow.placement.all("cpu")
fault = options().fault if RANK == FAULT_RANK else ""

values = flow.ones(6)
flow.comm.all_reduce(values)
flow.comm.broadcast(values, 0)
whole = values.to_global(ALL, WHOLE)
if RANK == 0:  # neither needs another rank
    whole.numpy()
    whole.to_global(sbp=ROWS)
    flow.comm.send(values, 1)
elif RANK == 1:
    flow.comm.recv(0)
shards = values.to_global(PAIR, ROWS)
if fault == "implicit":
    time.sleep(600)
if RANK < 2:
    shards.softmax(0).to_local().numpy()  # gathers them, with no call that Python sees
    if fault != "skipped":
        shards.to_global(sbp=WHOLE).to_local().numpy()
flow.comm.barrier()
