"""Which starts make one run. Each node's first heartbeat is stored, as its supervisor would."""

import os
import shlex
from dataclasses import replace

import pytest

from tracker.launch.cluster.assignment import assign_node
from tracker.launch.cluster.launchers import Launcher
from tracker.launch.cluster.membership import Stage, heartbeats_folder
from tracker.launch.options import Options
from tracker.storage import Folder

AGENT = "torchrun --nnodes=2 --master-addr=head --node-rank={} train.py"


pytestmark = pytest.mark.usefixtures("own_spools")


@pytest.fixture
def node(data):
    def take(line, environ=None, name="train", run_id=None):
        launcher = Launcher.of(shlex.split(line), environ or {}, is_task=False)
        assigned = assign_node(launcher, name, Options(run_id=run_id), data, pytest.fail)
        if assigned.spool:
            tell(assigned)
        return assigned

    return take


def tell(node, **news):
    node.storage.put(
        f"{heartbeats_folder(node.run_id)}/{replace(node.first_heartbeat, **news).name}", b""
    )


def end(*nodes):
    for node in nodes:
        tell(node, segments=1, attempts=node.first_attempt + 1, stage=Stage.GONE)


def slurm(task=None, step=0, restarts=0, job=7):
    batch = {"JOB_ID": job, "RESTART_COUNT": restarts, "JOB_NUM_NODES": 1}
    more = {} if task is None else {"STEP_ID": step, "STEP_NUM_TASKS": 2, "PROCID": task}
    return {f"SLURM_{name}": str(value) for name, value in (batch | more).items()}


def test_agents_of_one_rendezvous_share_a_run_and_the_next_job_there_has_another(node):
    first = [node(AGENT.format(position)) for position in (1, 0)]
    end(*first)
    second = [node(AGENT.format(position)) for position in (0, 1)]
    assert first[0].run_id == first[1].run_id != second[0].run_id == second[1].run_id


def test_an_agent_that_was_killed_while_it_waited_is_no_part_of_the_next_job(node):
    killed, again, peer = (node(AGENT.format(position)) for position in (0, 0, 1))
    assert killed.run_id != again.run_id == peer.run_id


def test_a_job_that_fell_silent_long_ago_is_not_joined(node, data):
    dead = node(AGENT.format(0))
    for path in data.path.rglob("*"):
        os.utime(path, (1, 1))
    assert node(AGENT.format(1)).run_id != dead.run_id


def test_another_rendezvous_is_another_run(node):
    assert node(AGENT.format(0)).run_id != node(AGENT.format(1).replace("head", "other")).run_id


def test_an_id_that_is_given_again_adds_an_attempt(node):
    end(*(node(AGENT.format(position), run_id="big") for position in (0, 1)))
    again = [node(AGENT.format(position), run_id="big") for position in (0, 1)]
    assert [(one.run_id, one.launch, one.first_attempt) for one in again] == [("big", 1, 1)] * 2


def test_without_the_storage_a_job_starts_and_an_id_still_finds_its_run(data, monkeypatch):
    def put(*_):
        raise TimeoutError("no answer")

    monkeypatch.setattr(Folder, "put", put)
    launcher, warnings = Launcher.of(AGENT.format(0).split(), {}, is_task=False), []
    for run_id in ("big", None):
        assigned = assign_node(
            launcher, "train", Options(run_id=run_id, storage="shared"), data, warnings.append
        )
        assert (assigned.run_id == "big") == bool(run_id)
    assert "The logs wait on this node" in warnings[0] and "a run of its own" in warnings[1]


def test_each_job_of_a_slurm_step_is_one_run_of_its_own(node):
    jobs = [("train", 0, 7), ("train", 0, 7), ("evaluate", 0, 7), ("train", 1, 7), ("train", 0, 8)]
    # One task may be through all of its jobs before the other starts.
    first, second = (
        [node("python x.py", slurm(task, step, job=job), name).run_id for name, step, job in jobs]
        for task in (0, 1)
    )
    assert first == second and len(set(first)) == len(jobs)


def test_a_requeue_carries_on_the_run_though_the_script_is_told_to_resume(node):
    before = [node("python train.py", slurm(task)) for task in (0, 1)]
    end(*before)
    after = [node("python train.py --resume", slurm(task, restarts=1)) for task in (1, 0)]
    assert {(one.run_id, one.first_attempt) for one in after} == {(before[0].run_id, 1)}


def test_after_a_requeue_each_run_of_a_sweep_finds_its_own(node):
    before = [node(f"python train.py --seed {n}", slurm()).run_id for n in (1, 2)]
    after = [node(f"python train.py --seed {n}", slurm(restarts=1)).run_id for n in (2, 3)]
    assert after[0] == before[1] and len({*before, *after}) == 3
