"""Which node acts on a run's end. The first is played by its heartbeats."""

import time
from types import SimpleNamespace

import pytest

from tests.tracker.launch.cluster.test_assignment import AGENT, tell
from tracker.launch.cluster.assignment import assign_node
from tracker.launch.cluster.coordinator import Coordinator
from tracker.launch.cluster.launchers import Launcher
from tracker.launch.cluster.membership import Stage
from tracker.launch.options import Options
from tracker.launch.supervisor_log import SupervisorLog

pytestmark = pytest.mark.usefixtures("own_spools")


@pytest.mark.parametrize(("stage", "acts"), [(Stage.ENDED, False), (Stage.GONE, True)])
def test_a_node_acts_only_if_the_leader_had_gone_before_its_end_was_shipped(data, stage, acts):
    def node(rank):
        launcher = Launcher.of(AGENT.format(rank).split(), {}, is_task=False)
        return assign_node(launcher, "train", Options(run_id="both"), data, pytest.fail)

    first, second = node(0), node(1)
    tell(first, stage=stage)
    job = SimpleNamespace(interrupted_at=None, killed_for=None, linger=time.sleep)
    log = SupervisorLog(data.new_run("both"), second)
    coordinator = Coordinator(job, log, Options(), pytest.fail)
    try:
        coordinator.gather()
        tell(first, segments=1, stage=Stage.GONE)
        while not coordinator.leads:
            time.sleep(0.05)
        assert coordinator.acts_on_end == acts
    finally:
        coordinator.leave()
        log.close()
