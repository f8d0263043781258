import os
import subprocess

import psutil
import pytest

from tracker.runners.process.resources import Resources

MIB = 1 << 20


@pytest.mark.parametrize(
    ("user", "gpus", "expected"),
    [
        ("own", [], {"gpu.1.percent": 93, "gpu.1.memory_bytes": 700 * MIB}),
        ("own", ["b"], {"gpu.1.percent": 93, "gpu.1.memory_bytes": 700 * MIB}),
        ("other", ["b"], {"gpu.1.percent": 93, "gpu.1.memory_bytes": 900 * MIB}),  # a container
        ("other", ["a"], {"gpu.0.memory_bytes": MIB}),
        ("other", [], {}),
    ],
)
def test_a_rank_has_the_figures_of_its_own_gpus(tmp_path, monkeypatch, user, gpus, expected):
    pid = os.getpid()
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\ncase $1 in\n"
        "--query-gpu=*) echo 'GPU-a, 0, [N/A], 1'; echo 'GPU-b, 1, 93, 900';;\n"
        f"*) echo 'GPU-b, {pid if user == 'own' else pid + 1}, 700';;\nesac\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    values = Resources().sample([psutil.Process()], lambda: {pid: gpus})[pid]
    assert {key: value for key, value in values.items() if key.startswith("gpu")} == expected


def test_a_process_that_has_ended_is_not_drawn_as_using_no_memory():
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert Resources().sample([psutil.Process(child.pid)], dict) == {}
