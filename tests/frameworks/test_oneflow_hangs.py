"""OneFlow's collectives, as far as its Python layer shows them."""

import pytest

from tests.frameworks.case import JOBS
from tests.frameworks.cases.oneflow import JOB, launcher
from tests.frameworks.jobs.witness import FAULT_RANK, FAULT_STEP
from tests.support.environments import environment
from tests.support.scripts import Logged
from tracker.monitor import Assessor
from tracker.runners.probe.events import InstrumentFailedEvent, IssuedEvent

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600)]
SOON = "--hang-timeout=10"


@pytest.fixture
def run(cli, data):
    def run(job, *arguments, ranks=2, options=()):
        launch = [environment("oneflow").python, *launcher(ranks).split()[1:]]
        cli("run", "--on-hang=kill", *options, "--", *launch, JOBS / job, *arguments, code=None)
        (folder,) = data.runs()
        assert not Logged(folder).events(InstrumentFailedEvent)
        return Logged(folder), Assessor().assess(folder).findings

    return run


def code_at(site):
    file, line = site.rsplit(":", 1)
    return (JOBS / file).read_text().splitlines()[int(line) - 1].strip()


def test_ranks_count_alike_the_calls_that_need_each_other_and_no_others(run):
    logged, findings = run("oneflow_waits.py", ranks=3)

    assert not findings
    counts = {rank: sorted(event.issued.values()) for rank, event in logged.ranked(IssuedEvent)}
    # A send or a receive, a call in the pair of ranks, and five of all ranks.
    assert counts == {0: [1, 1, 5], 1: [1, 1, 5], 2: [5]}


def test_a_rank_that_is_stuck_is_named_with_the_all_reduce_of_ddp_that_waits_for_it(run):
    _, (hang,) = run(JOB, "--fault", "stuck", options=[SOON])

    assert (hang.kind, hang.step, hang.ranks) == ("hang", FAULT_STEP, (FAULT_RANK,))
    awaited = hang.evidence["awaited"]
    assert (awaited["op"], awaited["waiting"], awaited["absent"]) == ("all_reduce", [0], [1])
    assert code_at(awaited["site"]).endswith(".backward()")


def test_a_skipped_collective_is_proved_to_be_a_deadlock(run):
    _, (hang,) = run("oneflow_waits.py", "--fault", "skipped", ranks=3)

    assert hang.evidence["proved"]
    waits = {(wait["op"], *wait["waiting"]): wait["absent"] for wait in hang.evidence["waits"]}
    assert waits == {("to_global", 0): [1], ("barrier", 1, 2): [0]}


def test_a_transfer_that_python_does_not_see_is_told_as_the_read_that_waits_for_it(run):
    _, (hang,) = run("oneflow_waits.py", "--fault", "implicit", options=[SOON])

    assert (hang.ranks, hang.evidence["proved"]) == ((FAULT_RANK,), False)
    awaited = hang.evidence["awaited"]
    assert (awaited["op"], awaited["waiting"]) == ("a read of a tensor", [0])
    assert code_at(awaited["site"]).startswith("shards.softmax")
    assert "every rank has called" not in hang.summary
