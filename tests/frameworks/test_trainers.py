"""What the shared suite does not ask of Lightning, Hugging Face's libraries and Ray."""

import json
import subprocess
import sys

import pytest

from tests.frameworks.case import JOBS
from tests.frameworks.jobs.witness import FAULT_RANK, FAULT_STEP, STEPS
from tests.support.environments import environment

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600)]


@pytest.fixture
def python(cli):
    """Runs Python in the frameworks' environment, with no `tracker run`."""
    home = environment("trainers")
    variables = cli.env | home.variables | {"PYTHONPATH": cli.env["PYTHONPATH"]}

    def run(script, *arguments, code=0):
        command = [home.python, JOBS / script, *arguments]
        done = subprocess.run(command, cwd=cli.cwd, env=variables, capture_output=True, text=True)
        assert done.returncode == code and "instrument failed" not in done.stderr, done.stderr

    return run


def sql(cli, query):
    rows = json.loads(cli.here("sql", "--format", "json", query).stdout)
    return [tuple(row.values()) for row in rows]


def steps_of(cli, key):
    return sql(cli, f"SELECT list(step ORDER BY step) FROM metrics WHERE key = '{key}'")[0][0]


def summary(cli):
    return sql(cli, "SELECT project, name, status, world_size, steps FROM runs")


def test_lightnings_logger_brings_the_ranks_that_lightning_starts_into_its_run(cli, python):
    python("lightning_fit.py", "--logger", "tracker", "--strategy", "ddp_spawn")

    assert summary(cli) == [("shapes", "classifier", "finished", 2, STEPS)]
    assert steps_of(cli, "train_loss") == [1, 3, 5, 7]
    assert sql(cli, "SELECT config->>'width' FROM runs") == [("16",)]


def test_accelerates_tracker_records_a_run_under_the_project_that_it_was_given(cli, python):
    python("accelerate_loop.py", "--logger", "tracker")

    assert summary(cli) == [("shapes", "accelerate_loop", "finished", 1, STEPS)]
    assert steps_of(cli, "train_loss") == list(range(1, STEPS + 1))
    assert sql(cli, "SELECT DISTINCT key FROM metrics ORDER BY key") == [
        ("gradient.norm",),
        ("train_loss",),
    ]


def test_the_trainers_callback_records_a_resume_at_the_trainers_own_steps(cli, python):
    python("transformers_trainer.py")
    python("transformers_trainer.py", "--logger", "tracker", "--resume", "out/checkpoint-3")

    assert summary(cli) == [("shapes", "tiny-gpt2", "finished", 1, STEPS)]
    logged = "SELECT step, value FROM metrics WHERE key = 'loss' ORDER BY step"
    recorded = sql(cli, "SELECT job_step, loss FROM steps ORDER BY step")
    assert [step for step, _ in recorded] == [4, 5, 6, 7, 8]
    assert dict(recorded) == pytest.approx(dict(sql(cli, logged)), rel=1e-5)
    assert sql(cli, "SELECT key FROM metrics WHERE key LIKE '%/%'") == []
    assert sql(cli, "SELECT kind FROM findings") == []


def test_a_resume_carries_on_lightnings_count_though_the_optimizer_keeps_none(cli, python):
    alone = ("lightning_fit.py", "--strategy", "auto")
    python(*alone)
    python(*alone, "--logger", "tracker", "--resume", "saved/epoch=0.ckpt")

    assert sql(cli, "SELECT list(job_step ORDER BY step) FROM steps") == [([5, 6, 7, 8],)]
    assert sql(cli, "SELECT kind FROM findings") == []


def test_workers_of_a_ray_cluster_from_before_join_and_their_failure_is_told(cli, python):
    job = [environment("trainers").python, JOBS / "ray_train.py", "--fault", "crash"]
    command = [sys.executable, "-m", "tracker", "run", "--", *job]
    python("on_loopback.py", "--cluster", *command, code=1)

    assert sql(cli, "SELECT kind, step, ranks FROM findings") == [
        ("crash", FAULT_STEP, [FAULT_RANK])
    ]
    assert sql(cli, "SELECT evidence ->> 'error' FROM findings") == [("ValueError",)]
    reports = "SELECT rank, step, value FROM metrics WHERE key = 'train_loss' ORDER BY ALL"
    assert sql(cli, reports) == sql(cli, "SELECT rank, step, loss FROM steps ORDER BY ALL")
    assert sql(cli, "SELECT count(*) FROM steps") == [(2 * (FAULT_STEP - 1),)]
