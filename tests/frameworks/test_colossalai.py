"""What the shared suite does not ask of ColossalAI."""

import subprocess

import pytest

from tests.frameworks.case import JOBS, torchrun
from tests.support.environments import environment

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600)]


def test_recording_gemini_gathers_no_chunk_and_changes_no_loss(cli):
    """During a pass, any method of a parameter that the probe called would gather its chunk."""
    launch = [environment("colossalai").python, *torchrun(2).split()[1:]]
    job = [*launch, JOBS / "colossalai_zero.py", "--stage", "3"]

    def totals(result):
        return sorted(line for line in result.stdout.splitlines() if "collectives:" in line)

    options = {"cwd": cli.cwd, "env": cli.env, "text": True, "timeout": 600}
    expected = totals(subprocess.run(job, capture_output=True, check=True, **options))

    assert len(expected) == 2
    assert totals(cli("run", "--", *job)) == expected
