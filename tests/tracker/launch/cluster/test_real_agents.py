"""Real torchrun agents, each under its own `tracker run`, that share no data folder."""

import sys
import time

import pytest

from tests.support.command_line import torchrun
from tests.support.nodes import RESUMING, Machine, agent, losses, recorded_losses, whole_curve
from tests.support.s3 import BUCKET, S3Server, free_ports
from tests.support.supervised import eventually
from tests.support.waiting import causes
from tracker.render.figures.run_charts import run_figure
from tracker.store import Store
from tracker.store.series import Quantity, Scope, Source

pytestmark = pytest.mark.heavy

OUTAGE_S = 60


def test_over_s3_an_outage_loses_nothing_and_a_hang_across_the_nodes_is_explained(tmp_path):
    [port] = free_ports(1)
    job = [RESUMING, "--until=never", "--pause=0.1", "--hang-when=hang"]
    with S3Server(tmp_path / "s3") as s3:
        variables = s3.variables | {"TRACKER_STORAGE": s3.url("team")}
        with (
            Machine(tmp_path, "first", **variables) as first,
            Machine(tmp_path, "second", **variables) as second,
        ):
            for position, machine in enumerate((first, second)):
                options = ["--hang-timeout=20", "--on-hang=kill"]
                machine.start(*options, "--", *agent(position, port), *job)
            eventually(lambda: (run := first.run()) and run.coverage.steps_compared > 5)

            s3.stop()
            before, back_at = len(losses(tmp_path, 1)), time.monotonic() + OUTAGE_S
            eventually(lambda: time.monotonic() > back_at)
            assert len(losses(tmp_path, 1)) > before + 20
            during = first.run()
            assert (during.status, during.findings) == ("running", ())
            assert any("are late" in gap for gap in during.coverage.not_checked)
            s3.start()

            (tmp_path / "hang").touch()
            assert (first.wait(), second.wait()) == (124, 124), first.output + second.output
        laptop = Machine(tmp_path, "laptop", **variables)
        laptop.cli("sync")
        refused = laptop.cli("run", "true", env={"AWS_SECRET_ACCESS_KEY": "mistyped"}, code=125)
        assert refused.stderr.startswith(f"tracker: cannot use {s3.url('team')}: ")

    for machine in (first, second, laptop):
        run = machine.run()
        assert (run.status, run.world_size, run.attempts) == ("hung", 2, 1)
        [hang] = run.findings
        assert (hang.kind, hang.ranks) == ("hang", (1,))
        assert causes(hang) == ["stuck"]
        assert run.coverage.steps_compared >= len(losses(tmp_path, 1))
        assert not machine.spools
    for rank in (0, 1):
        assert losses(tmp_path, rank) == recorded_losses(laptop.cli, rank)


def test_two_elastic_restarts_are_three_attempts_of_one_run_with_one_curve(tmp_path):
    [port] = free_ports(1)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=4"]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
    job = [*launcher, "--local-addr=127.0.0.1", RESUMING, "--crash-at", 12, 23]
    storage = {"TRACKER_STORAGE": str(tmp_path / "shared")}
    with (
        Machine(tmp_path, "first", **storage) as first,
        Machine(tmp_path, "second", **storage) as second,
    ):
        first.start("--", *job)
        second.start("--", *job)
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output

    for machine in (first, second):
        check_two_resumes(machine, tmp_path)


def test_two_restarts_on_one_machine_are_three_attempts_with_one_curve(tmp_path):
    with Machine(tmp_path, "only") as machine:
        machine.start("--", *torchrun(2, "--max-restarts=2", RESUMING, "--crash-at", 12, 23))
        assert machine.wait() == 0, machine.output
    check_two_resumes(machine, tmp_path)


def check_two_resumes(machine, folder):
    run = machine.run()
    assert (run.status, run.attempts) == ("finished", 3)
    found = [(f.kind, f.attempt, f.ranks, f.job_step) for f in run.findings]
    assert found == [("crash", 0, (1,), 13), ("crash", 1, (1,), 24)]
    assert machine.cli.sql(
        "SELECT attempt, min(job_step) AS first, max(job_step) AS last, count(DISTINCT rank) AS n "
        "FROM steps GROUP BY attempt ORDER BY attempt"
    ) == [
        {"attempt": attempt, "first": start, "last": end, "n": 2}
        for attempt, (start, end) in enumerate([(1, 12), (11, 23), (21, 30)])
    ]
    assert losses(folder, 0) == recorded_losses(machine.cli, 0)
    own = [dict(losses(folder, rank)) for rank in (0, 1)]
    means = [(step, pytest.approx((own[0][step] + own[1][step]) / 2)) for step in range(1, 31)]
    assert whole_curve(machine.cli) == means

    store = Store(machine.data)
    scope = Scope(run.run_id)
    figure = run_figure(store, run, scope, Quantity(Source.STEPS, "loss"))
    drawn = [dict(zip(line.x, line.y, strict=True)) for line in figure.data if line.showlegend]
    assert drawn == list(map(pytest.approx, own))


def test_a_node_that_loses_power_is_named_and_its_spool_can_be_shipped_later(tmp_path):
    [port] = free_ports(1)
    storage = {"TRACKER_STORAGE": str(tmp_path / "shared")}
    with (
        Machine(tmp_path, "first", **storage) as first,
        Machine(tmp_path, "second", **storage) as second,
    ):
        for position, machine in enumerate((first, second)):
            machine.start("--", *agent(position, port), RESUMING, "--until=never", "--pause=0.1")
        eventually(lambda: (run := first.run()) and run.coverage.steps_compared > 5)
        first.lose_power()  # the one that leads
        assert second.wait() == 1

    run = second.run()
    [crash] = run.findings
    assert (run.status, crash.kind, crash.ranks) == ("failed", "crash", (0,))
    assert crash.evidence["hosts"] == [run.members[0].host] and crash.summary in second.output

    first.cli("sync")
    second.cli("sync")
    assert not first.spools
    assert recorded_losses(second.cli, 0)[: len(losses(tmp_path, 0))] == losses(tmp_path, 0)


def test_a_versioned_bucket_keeps_nothing_of_the_files_that_were_removed(tmp_path):
    with S3Server(tmp_path / "s3") as s3:
        client = s3.client()
        client.make_bucket_versioned(BUCKET)
        with Machine(tmp_path, "only", **s3.variables, TRACKER_STORAGE=s3.url("team")) as only:
            only.start("--", "sleep", "9")
            assert only.wait() == 0, only.output
        listed = client.call_s3("list_object_versions", Bucket=BUCKET, Prefix="team/")
    kept = [version["Key"] for version in listed["Versions"]]
    assert sum("/parcels/" in key for key in kept) >= 3
    assert sum("/pulses/" in key or "/clock/" in key for key in kept) == 1
    assert listed.get("DeleteMarkers", []) == []
