"""vLLM's own model and loader, in a process beside the trainer."""

import pytest

from tests.frameworks.case import JOBS
from tests.support.environments import environment
from tracker.monitor import Monitor

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600)]


def test_fused_layers_that_the_sync_leaves_out_are_named_as_the_trainer_has_them(cli, data):
    home = environment("vllm")
    cli("run", "--", home.python, JOBS / "vllm_rollouts.py", "layers.1.mlp", env=home.variables)
    (folder,) = data.runs()
    run = Monitor(folder).poll()
    assert (run.attempts, run.layout) == (1, "1 training + 1 inference")
    [finding] = run.findings
    assert (finding.kind, finding.is_alarm, finding.step) == ("stale_copy", True, 2)
    names = [f"model.layers.1.mlp.{layer}_proj.weight" for layer in ("gate", "up", "down")]
    assert list(finding.parameters) == names
