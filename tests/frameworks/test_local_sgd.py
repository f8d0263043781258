import pytest

from tests.frameworks.case import JOBS
from tests.support.environments import environment
from tracker.monitor import Monitor

pytestmark = pytest.mark.heavy


def test_accelerates_local_sgd_is_no_alarm_before_it_has_averaged(cli, data):
    home = environment("trainers")
    torchrun = home.python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    cli("run", "--", *torchrun, JOBS / "accelerate_local_sgd.py", env=home.variables)

    (folder,) = data.runs()
    run = Monitor(folder).poll()
    assert run.steps == 12
    assert [found.kind for found in run.findings if found.severity != "info"] == []
    assert any("local SGD" in gap for gap in run.coverage.not_checked)
