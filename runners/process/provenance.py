"""What it takes to tell later which code ran, and where. Nothing in it is a secret."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..probe.masking import mask

_RECORDED_VARIABLES = re.compile(
    r"(TORCH_)?NCCL_\w+|GLOO_SOCKET_IFNAME|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING"
    r"|(OMP|MKL)_NUM_THREADS|CUBLAS_WORKSPACE_CONFIG|PYTORCH_(CUDA_)?ALLOC_CONF|PYTHONHASHSEED"
    r"|SLURM_(JOB_ID|STEP_ID|ARRAY_JOB_ID|ARRAY_TASK_ID|NODEID|NNODES|NTASKS|RESTART_COUNT)"
)
_SCRIPT_SUFFIXES = (".py", ".sh")
_LAUNCHER_MODULES = ("torch.distributed.", "accelerate.", "deepspeed.", "oneflow.distributed.")
_TOOL_LIMIT_S = 5


def default_name(command: Sequence[str]) -> str:
    """The script or module that the command runs, or else the program."""
    words = [word for argument in mask(command) for word in argument.split()]
    for index, word in enumerate(words):
        previous = words[index - 1] if index else ""
        if word.endswith(_SCRIPT_SUFFIXES):
            return Path(word).stem
        is_module = previous in ("-m", "--module") and re.fullmatch(r"[A-Za-z_][\w.]*", word)
        if is_module and not word.startswith(_LAUNCHER_MODULES):
            return str(word)
    return Path(command[0]).name


def provenance(command: Sequence[str], environ: Mapping[str, str]) -> dict[str, Any]:
    scripts = [word for word in command if word.endswith(_SCRIPT_SUFFIXES) and _is_readable(word)]
    recorded = filter(_RECORDED_VARIABLES.fullmatch, sorted(environ))
    return {
        "host": socket.gethostname(),
        "cwd": os.getcwd(),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "code": {name: hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in scripts},
        "environment": mask({name: environ[name] for name in recorded}),
    }


def _is_readable(name: str) -> bool:
    return os.path.isfile(name) and os.access(name, os.R_OK)


def output_of(*command: str) -> str | None:
    """None if the tool is missing, fails or takes too long."""
    null = subprocess.DEVNULL
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(command, stdin=null, stderr=null, timeout=_TOOL_LIMIT_S)
        return output.decode(errors="replace").strip()
    return None
