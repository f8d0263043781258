import json
import os
import re
import subprocess

import pytest

from tests.support.command_line import ROOT
from tests.support.environments import environment
from tracker.runners.gpu_check import RESULTS

SELF_TEST = """
import torch
from tracker.runners.probe.device import plans
from tracker.runners.probe.gpu_kernels import launches, self_test

print(self_test.disagreement(torch.device("cpu"), large=False))
rows = launches._Rows
launches._Rows = lambda own, programs: rows(
    [(row[0] - (row[0] > 9000), *row[1:]) for row in own], programs
)
plans._recent.clear()
print(self_test.disagreement(torch.device("cpu"), large=False))
"""

COMPILES = """
import json, torch
from tracker.runners.probe.device.plans import locate
from tracker.runners.probe.gpu_kernels import kernels, launches

device = torch.device("cuda", 0)
for tensors in ([torch.empty(1 << 20, device=device)], [torch.empty(9, device=device)[1:]] * 16):
    launches.checksums(device, locate(tensors))
    launches.sketches(device, locate(tensors))
found = {}
for kernel in (kernels.checksum_spans, kernels.sketch_tiles):
    built = kernel.device_caches[0][0] if hasattr(kernel, "device_caches") else kernel.cache[0]
    found[kernel.__name__] = [binary.asm["ptx"] for binary in built.values()]
print(json.dumps(found))
"""


def test_under_the_interpreter_the_self_test_passes_and_notices_one_lost_value(gpu):
    sound, short = gpu.execute([gpu.python, "-c", SELF_TEST], TRITON_INTERPRET="1").splitlines()
    assert (sound, short) == ("None", "its sketches of torch.float32 are wrong")


@pytest.mark.heavy
def test_under_the_interpreter_the_whole_self_test_passes_as_a_gpu_is_given_it():
    script = "import torch; from tracker.runners.probe.gpu_kernels import self_test\n"
    script += "print(self_test.disagreement(torch.device('cpu')))"
    command, variables = [environment("torch_2_16").python, "-c", script], {"TRITON_INTERPRET": "1"}
    assert subprocess.check_output(command, cwd=ROOT, env=os.environ | variables) == b"None\n"


def test_each_kernel_is_built_once_and_loads_sixteen_bytes_at_a_time(gpu):
    built = json.loads(gpu.execute([gpu.python, "-c", COMPILES]))
    (checksums,), (sketches,) = built["checksum_spans"], built["sketch_tiles"]
    # A warp takes a block in 8 loads of float32 or 4 of each half type, and 8 of keys for each.
    assert checksums.count("ld.global.v4.b32") == 8 + 4 + 4 + 3 * 8
    assert len(re.findall(r"(mul|mad)\.wide\.s32", checksums)) >= 3 * 32
    assert "ld.global.v4.b32" in sketches


def test_the_gpu_check_needs_only_torch_and_its_logs_are_judged_elsewhere(gpu, cli, tmp_path):
    script = f"""
import pathlib, sys
sys.path = [str({str(ROOT)!r}), *(entry for entry in sys.path if "site-packages" not in entry)]
from tracker.runners import gpu_check
from tracker.runners.gpu_check import table
folder = pathlib.Path("check")
gpu_check.record(sys.executable, folder, str, ["kernel", "workers", "graphs", "hang"], ["--small"])
print(table.text(folder, table.rows(folder, None)))
"""
    here = gpu.execute([gpu.python, "-c", script], XDG_CACHE_HOME=str(tmp_path / "cache"))
    verdicts = re.findall(r"  (ok|FAILED|not judged)  ", here)
    assert verdicts == ["FAILED", "ok", "ok", "not judged"], (
        tmp_path / "check" / RESULTS
    ).read_text()
    elsewhere = cli("doctor", "--gpu-logs", "check", code=1).stdout
    assert re.search(r"Hang, two NCCL ranks +ok +Rank 0 waits in all_reduce", elsewhere)
