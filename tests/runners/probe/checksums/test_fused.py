import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from tests.support.launcher import ROOT
from tracker.runners.probe.checksums import kernels

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")


def check(**environment):
    command = [sys.executable, "-m", "benchmarks.gpu"]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, text=True)


@needs_triton
def test_the_triton_kernel_agrees_with_torch_under_the_interpreter():
    assert "Every path agrees on cpu" in check(TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_every_path_agrees_on_a_gpu_and_none_makes_the_host_wait():
    assert "Every path agrees on cuda" in check()


def test_a_triton_kernel_that_cannot_run_gives_way_to_torch(monkeypatch, capfd):
    choose, device = kernels.device_kernel.__wrapped__, torch.device("cpu")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv(kernels.SETTING, raising=False)
    assert choose(device, torch.float32) is None
    assert capfd.readouterr().err == ""
    monkeypatch.setenv(kernels.SETTING, "triton")
    assert choose(device, torch.float32) is None
    assert "the Triton checksum kernel is not used" in capfd.readouterr().err
