"""What the shared suite does not ask of OneFlow, whose steps the probe records without torch."""

import json
import re
import subprocess

import pytest
import torch

import tracker
from tests.frameworks.case import JOBS
from tests.frameworks.cases.oneflow import JOB, PRIVATELY, launcher
from tests.frameworks.jobs.witness import FAULT_RANK, FAULT_STEP, STEPS
from tests.support.environments import environment
from tests.support.supervised import events
from tracker.runners.probe.checksums.dispatch import measure

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600)]


@pytest.fixture
def python():
    return environment("oneflow").python


@pytest.fixture
def alone(python):
    return [python, *PRIVATELY.split(), JOBS / "oneflow_alone.py"]


@pytest.fixture
def launch(python):
    return [python, *launcher(2).split()[1:]]


def unrecorded(cli, *command):
    options = {"capture_output": True, "text": True, "check": True, "timeout": 600}
    return subprocess.run(command, cwd=cli.cwd, env=cli.env, **options).stdout


def findings(cli):
    return json.loads(cli.here("findings", "latest", "--json").stdout)


def test_recording_changes_no_result_and_needs_nothing_of_other_ranks(cli, python, launch):
    """A collective of the probe's would find no partner in a rank that is not recorded."""
    job = [JOBS / JOB, "--strategy", "global"]
    finals = [cli.cwd / f"final-{rank}" for rank in range(2)]
    unrecorded(cli, *launch, *job)
    expected = [file.read_text() for file in finals]
    for file in finals:
        file.unlink()

    only_first = ["sh", "-c", '[ "$RANK" = 0 ] || export TRACKER_OFF=oneflow; exec "$@"', "sh"]
    cli("run", "--", *launch, "--no_python", *only_first, python, *job)

    assert [file.read_text() for file in finals] == expected
    assert tracker.sql("SELECT rank FROM steps")["rank"].tolist() == [0] * STEPS


def test_a_crash_that_leaves_the_job_hanging_is_named_with_its_line(cli, launch):
    stop = ["--on-finding", "crash=stop"]
    cli("run", *stop, "--", *launch, JOBS / JOB, "--fault", "crash", code=None)

    first = findings(cli)[0]
    assert (first["kind"], first["ranks"], first["step"]) == ("crash", [FAULT_RANK], FAULT_STEP)
    assert f"{JOB}:" in first["summary"]


@pytest.mark.parametrize("kernel", ["", "torch"])
def test_digests_are_those_that_torch_gets(cli, alone, kernel):
    cli("run", "--", *alone, "dtypes", env={"TRACKER_KERNEL": kernel})

    values = torch.arange(1_100_000, dtype=torch.float32) % 251 / 7 - 9
    recorded = tracker.sql("SELECT * FROM checksums WHERE step = 1 AND parameter LIKE '%float%'")
    assert len(recorded) == 17
    for row in recorded.itertuples():
        dtype, size = row.parameter.split("_")
        tensor = values[:3000].reshape(50, 60).T if size == "turned" else values[: int(size)]
        (digest,), (norm,) = measure([tensor.to(getattr(torch, dtype))])
        assert (row.digest, row.norm) == (f"{digest:016x}", pytest.approx(norm)), row.parameter


def test_two_models_with_closures_and_clearing_by_hand_raise_no_alarm(cli, alone):
    cli("run", "--fail-on", "warning", "--", *alone, "habits")

    steps = tracker.sql("SELECT * FROM steps ORDER BY step")
    assert steps["job_step"].tolist()[:4] == [101, 1, 102, 2]
    assert len(steps) == 2 * STEPS
    assert steps[["loss", "grad_norm"]].notna().all(axis=None)
    models = tracker.sql("SELECT DISTINCT model FROM checksums")["model"]
    assert set(models) == {"Sequential", "Sequential#2"}


def test_a_closure_is_no_edit_and_its_discarded_pass_is_no_loss(cli, alone, data):
    printed = cli("run", "--", *alone, "closure").stdout.split()

    steps = events(data, "step")
    assert [step.step for step in steps if step.edited] == [3]
    assert [step.loss for step in steps] == pytest.approx(list(map(float, printed)))


def test_a_graph_trains_as_ever_and_is_said_to_be_unchecked(cli, alone, snapshot):
    result = cli("run", "--fail-on", "warning", "--", *alone, "graph")

    assert result.stdout == unrecorded(cli, *alone, "graph")
    assert re.findall("Not checked: .*", result.stderr) == snapshot


def test_oneflow_is_recorded_under_the_name_of_torch_too(cli, alone):
    result = cli("run", "--", *alone, "as_torch")

    assert "instrument" not in result.stderr
    assert tracker.sql("SELECT count(loss) AS losses FROM steps")["losses"][0] == STEPS
