import os
import sys

import psutil
import pytest

from benchmarks.turns import Job
from tests.support.supervised import eventually
from tracker.runners.process.process_tree import is_alive

COUNTER = """
import itertools, os
print("pid", os.getpid(), flush=True)
for step in itertools.count():
    print("step", step, flush=True)
"""
LAUNCHER = "import subprocess, sys; subprocess.run(sys.argv[1:], start_new_session=True)"


def test_a_whole_job_rests_between_its_turns_and_ends_with_the_block():
    with Job(
        [sys.executable, "-c", LAUNCHER, sys.executable, "-c", COUNTER], dict(os.environ)
    ) as job:
        worker = psutil.Process(int(job.line_with("pid").split()[1]))
        job.start()
        job.turn(3)
        eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
        job.turn(20_000)  # more lines than a pipe holds, so the worker has to go on
        eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
    eventually(lambda: not is_alive(worker))


def test_a_job_that_ends_early_is_an_error_with_its_last_words():
    with (
        Job([sys.executable, "-c", "1 / 0"], dict(os.environ)) as job,
        pytest.raises(RuntimeError, match="ZeroDivisionError"),
    ):
        job.start()
