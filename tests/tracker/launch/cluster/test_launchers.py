import shlex
import socket
import sys

import pytest

from tests.support.command_line import torchrun
from tracker.launch.cluster.launchers import Launcher
from tracker.monitor import Monitor

BATCH = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
TASK = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}
POD = {"WORLD_SIZE": "4", "RANK": "3", "MASTER_ADDR": "head", "MASTER_PORT": "1"}


def start(line, environ=None):
    return Launcher.of(shlex.split(line), environ or {}, is_task=False)


@pytest.mark.parametrize(
    ("line", "environ"),
    [
        ("python train.py", {}),
        ("torchrun --nproc-per-node 8 train.py --nnodes 4", {}),
        ("torchrun -m train --nnodes=4", {}),
        ("torchrun --standalone train.py", {"PET_NNODES": "2"}),
        ("torchrun --nnodes=1:4 --rdzv-endpoint=localhost:0 train.py", {}),
        ("torchrun --standal train.py", {"PET_NNODES": "2"}),
        ("torchrun --nnodes=two train.py", {}),
        ("sh -c 'torchrun --nnodes=2 --rdzv-endpoint=$(cat head):1 train.py'", {}),
        ("torchrun --nproc-per-node 8 train.py", POD),
        ("torchrun --standalone train.py", TASK),
        ("torchrun train.py", BATCH),
        ("python train.py", BATCH | {"SLURM_JOB_NUM_NODES": "1"}),
        ("python train.py", POD | {"TRACKER_RANK_TAKEN": "1"}),
    ],
)
def test_a_job_that_shows_no_other_node_is_not_joined_to_any(line, environ):
    assert not start(line, environ).spans_nodes


@pytest.mark.parametrize(
    ("line", "environ", "nodes", "position"),
    [
        ("torchrun --nnodes 2 --node_rank 1 --master_addr head train.py", {}, 2, 1),
        ("python -m torch.distributed.run --nnodes=2:3 --rdzv-endpoint=head train.py", {}, 3, 0),
        ("torchrun train.py", {"PET_NNODES": "4", "PET_NODE_RANK": "2"}, 4, 2),
        ("sh -c 'torchrun --nnodes=$N --node-rank=${I} train.py'", {"N": "3", "I": "2"}, 3, 2),
        ("torchrun --nnode=2 --node-r 1 --nproc 8 --no-python --master-a head train.py", {}, 2, 1),
        ("torchrun --no-python --nn 3 --rdzv_end=head train.py", {}, 3, 0),
        ("python train.py", POD, 4, 3),
        ("python train.py", TASK, 2, 1),
        ("srun torchrun --nnodes=2 train.py", BATCH, 0, 0),
    ],
)
def test_the_launcher_shows_how_many_nodes_there_are(line, environ, nodes, position):
    found = start(line, environ)
    assert (found.spans_nodes, found.nodes, found.position) == (True, nodes, position)


def test_a_rendezvous_is_named_by_the_place_that_its_words_stand_for(monkeypatch):
    def name(head, host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        line = "sh -c 'torchrun --nnodes=2 --rdzv-endpoint=$HEAD:1 train.py'"
        return start(line, {"HEAD": head}).rendezvous.name

    assert name("a", host="a") == name("a", host="b") != name("b", host="b")
    assert name("localhost", host="a") != name("localhost", host="b")


@pytest.mark.parametrize(
    ("line", "environ"),
    [
        ("torchrun --nnodes 2 --master_addr algo-1 --master_port 7777 train.py", {}),
        ("python train.py", POD | {"MASTER_ADDR": "algo-1", "MASTER_PORT": "7777"}),
    ],
)
def test_jobs_that_a_platform_gives_the_same_address_are_told_apart(line, environ):
    first, same, other = (
        start(line, environ | {"TRAINING_JOB_NAME": job}).rendezvous.name for job in "aab"
    )
    assert first == same != other


FAILS = """
import os, torch, torch.distributed as dist

def train(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    dist.barrier()
    if rank == 1:
        raise ValueError("no such shard")
    dist.barrier()

if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train(int(os.environ["RANK"]))
    else:
        torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.mark.parametrize("launcher", [torchrun(2), [sys.executable]], ids=["torchrun", "spawn"])
def test_a_launcher_that_is_given_a_rank_as_by_kubeflow_is_no_rank(cli, data, launcher):
    (cli.cwd / "train.py").write_text(FAILS)
    cli("run", "--", *launcher, "train.py", env={"RANK": "0", "WORLD_SIZE": "1"}, code=1)
    run = Monitor(*data.runs()).poll()
    assert (run.attempts, run.world_size) == (1, 2)
    assert [(found.kind, found.ranks) for found in run.findings] == [("crash", (1,))]


def test_a_rank_that_fails_before_it_joins_is_named_though_its_agent_has_its_number(cli, data):
    (cli.cwd / "train.py").write_text("import torch\nraise ValueError('no such shard')")
    cli("run", "--", *torchrun(1, "train.py"), env={"RANK": "0", "WORLD_SIZE": "1"}, code=1)
    (crash,) = Monitor(*data.runs()).poll().findings
    assert (crash.ranks, crash.evidence["error"]) == ((0,), "ValueError")
