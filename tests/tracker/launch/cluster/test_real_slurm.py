"""Jobs on a real Slurm with two nodes, which share the data folder."""

import shlex
import sys

import pytest

from tests.support.nodes import RESUMING, losses, only_run, recorded_losses, whole_curve
from tests.support.slurm import NODES, Slurm
from tests.support.supervised import eventually

pytestmark = pytest.mark.heavy

RUN = [sys.executable, "-m", "tracker", "run"]
SRUN = ["srun", "--nodes=2", "--ntasks=2"]
JOB = [sys.executable, str(RESUMING)]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


def hosts(run):
    return {(one.attempt, one.rank): one.host for one in run.members if one.rank is not None}


def test_the_tasks_of_a_step_are_one_run_with_one_summary(slurm, cli, data):
    done = slurm(*SRUN, *RUN, "--", *JOB, cli=cli)

    run = only_run(data)
    assert (run.status, run.attempts, run.findings) == ("finished", 1, ()), done.stderr
    assert hosts(run) == {(0, rank): node for rank, node in enumerate(NODES)}
    assert run.coverage.steps_compared >= 30 and not run.coverage.not_checked
    assert done.stderr.count("tracker: ") == 1, done.stderr
    assert losses(cli.cwd, 1) == recorded_losses(cli, 1)
    assert not slurm.spools


def test_a_hang_across_the_nodes_ends_the_step(slurm, cli, data):
    (cli.cwd / "hang").touch()
    options = ["--hang-timeout=10", "--on-hang=kill", "--"]
    done = slurm(*RUN, *options, *SRUN, *JOB, "--hang-when=hang", cli=cli, code=124)

    run = only_run(data)
    [hang] = run.findings
    assert (run.status, hang.kind, hang.ranks) == ("hung", "hang", (1,)), done.stderr
    assert "nothing more has come" not in done.stderr and not slurm.spools


@pytest.mark.parametrize(
    "launcher", [[*RUN, "--", *SRUN], [*SRUN, *RUN, "--"]], ids=["around srun", "inside srun"]
)
def test_a_requeue_is_an_attempt_of_the_same_run(slurm, cli, data, launcher):
    script = cli.cwd / "job.sbatch"
    script.write_text(f"#!/bin/sh\n{shlex.join([*launcher, *JOB, '--wait-at', '12'])}\n")
    submission = ["--parsable", "--nodes=2", "--requeue", "--open-mode=append", "-ooutput.txt"]
    job = slurm("sbatch", *submission, script, cli=cli).stdout.strip()
    eventually(lambda: (cli.cwd / "passed-12").exists() or slurm.state(job) == "FAILED")
    slurm.requeue(job)
    eventually(lambda: slurm.state(job) in ("COMPLETED", "FAILED"))

    run, output = only_run(data), (cli.cwd / "output.txt").read_text()
    assert (run.status, run.attempts, run.findings) == ("finished", 2, ()), output
    assert hosts(run) == {(n, rank): node for n in (0, 1) for rank, node in enumerate(NODES)}
    for rank in (0, 1):
        assert losses(cli.cwd, rank) == recorded_losses(cli, rank)
    assert [step for step, _ in whole_curve(cli)] == list(range(1, 31))
