"""The GPU check's jobs and verdicts, on the CPU, where values are real."""

import json
import re
import sys

import pytest

from tracker.runners import gpu_check


def test_its_jobs_pass_and_a_loss_that_was_not_the_jobs_fails(cli, tmp_path):
    checks, folder = ["overflow", "drift"], tmp_path / "check"
    gpu_check.record(sys.executable, folder, str, checks, ["--device=cpu", "--small"])
    table = cli("doctor", "--gpu-logs", folder).stdout
    assert re.search(r"fp16 overflow +ok +12 steps recorded", table)
    assert re.search(r"Drift, two NCCL ranks +ok +Rank 1.* at step 7.* 2.bias", table)

    results = json.loads((folder / gpu_check.RESULTS).read_text())
    results["overflow"]["losses"][3] *= 1.01
    (folder / gpu_check.RESULTS).write_text(json.dumps(results))
    assert "step 4 has the loss" in cli("doctor", "--gpu-logs", folder, code=1).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gpu", "--python", sys.executable], "cannot use a GPU"),
        (["--gpu", "--python", "no-such-python"], "cannot run no-such-python"),
        (["--gpu-logs", "."], "is not the whole folder of a GPU check"),
        (["--gpu", "--", "true"], "only one of"),
    ],
)
def test_bad_input_gets_one_sentence(cli, arguments, cause):
    [line] = cli("doctor", *arguments, env={"CUDA_VISIBLE_DEVICES": ""}, code=2).stderr.splitlines()
    assert cause in line
