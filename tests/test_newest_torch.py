import subprocess

import pytest

from tests.support.command_line import ROOT
from tests.support.environments import environment


@pytest.mark.heavy
@pytest.mark.timeout(3600)
def test_the_usual_tests_pass_on_the_newest_torch():
    python = environment("torch_2_16").python
    command = [python, "-m", "pytest", "-q", "--numprocesses=2", "-p", "no:cacheprovider"]
    command.append("--ignore=tests/test_packaging.py")  # it builds environments of its own
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
