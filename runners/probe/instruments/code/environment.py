"""Records the packages, devices and variables that the job's own interpreter runs with."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
import sys
import time
from collections.abc import Iterator

from ...attempts import attempt_of_driver
from ...core import Instrument, Probe, Step
from ...events import EnvironmentEvent, Package
from ...masking import mask
from ...process_log import has_ranks
from ...secret_names import may_hold_secret
from ..script.description import DescriptionWriter
from .sources import Sources

# Not those that tell one launch from the next, such as a port or a job's id.
_VARIABLES = (
    r"(?:NCCL|RCCL|GLOO|UCX|FI|TORCH|PYTORCH|TORCHINDUCTOR|TORCHDYNAMO|TRITON|CUDA|CUDNN|CUBLAS|HIP"
    r"|ROCR|NVTE|OMP|MKL|KMP|OPENBLAS|ACCELERATE|FSDP|DS|PL|VLLM|XLA|FLASH_ATTENTION)_\w+(?<!_DIR)"
    r"|NVIDIA_TF32_OVERRIDE|PYTHONHASHSEED|PYTHONOPTIMIZE|LD_PRELOAD|LD_LIBRARY_PATH|WORLD_SIZE"
    r"|TOKENIZERS_PARALLELISM|(?:HF_HUB|HF_DATASETS|TRANSFORMERS)_OFFLINE"
)
_OF_THE_LAUNCH = r"(?:\w*_)?(?:RANK|PORT|ID|PID)|(?:SLURM|TORCHELASTIC|TRACKER)_\w+"
# Of any other variable that the job's code reads, only a value that can be no secret.
_SETTING = r"(?i)true|false|[-+]?(?:\d{1,8}(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"


class Environment(Instrument):
    name = "environment"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._born = time.time()
        self._log: str | None = None  # the one that has the following
        self._values: dict[str, str] = {}

    def on_run(self) -> None:
        self._born = time.time()

    def on_rank(self) -> None:
        self.record()

    def on_baseline(self, step: Step) -> None:
        self.record()  # by now the job has chosen its GPU

    def on_exit(self) -> None:
        log = self.probe.log
        if self._log != log.path and (log.rank is not None or not has_ranks(log.folder)):
            self.record()

    def record(self) -> None:
        """What this process's log lacks."""
        log = self.probe.log
        if not (log.path and log.folder and self.probe.instrument(DescriptionWriter).is_leader):
            return
        event = EnvironmentEvent(values={})
        if self._log != log.path:
            self._log, self._values, event.packages = log.path, {}, _packages()
        if log.rank is None:
            event.attempt = attempt_of_driver(log.folder, self._born)
        values = _values(self.probe.instrument(Sources).project.variables)
        event.values = {key: text for key, text in values if self._values.get(key) != text}
        self._values.update(event.values)
        if event.values:
            self.probe.emit(event)


def _values(read: set[str]) -> Iterator[tuple[str, str]]:
    yield "python", platform.python_version()
    yield "executable", str(sys.executable)
    yield "platform", f"{platform.system()} {platform.release()} {platform.machine()}"
    for name, value in mask(_variables(read)).items():
        yield f"${name}", value
    if "torch._utils" not in sys.modules:
        return
    torch = sys.modules["torch"]
    for key, name in (("torch", "__version__"), ("cuda", "cuda"), ("rocm", "hip")):
        if version := getattr(sys.modules.get("torch.version"), name, None):
            yield key, str(version)
    if torch.cuda.is_initialized():  # asking any sooner would start CUDA, and break a later fork
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        yield "gpu", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
        with contextlib.suppress(OSError, IndexError), open("/proc/driver/nvidia/version") as file:
            yield "gpu driver", re.findall(r"\s(\d+\.[\d.]+)\s", file.readline())[0]


def _variables(read: set[str]) -> dict[str, str]:
    own = {
        name for name in read if not (re.fullmatch(_OF_THE_LAUNCH, name) or may_hold_secret(name))
    }
    return {
        name: value
        for name, value in sorted(os.environ.copy().items())
        if re.fullmatch(_VARIABLES, name) or (name in own and re.fullmatch(_SETTING, value))
    }


def _packages() -> list[Package]:
    """From the names of their folders: `importlib.metadata` takes twenty times as long."""
    found: dict[str, Package] = {}
    for entry in sys.path:
        with contextlib.suppress(OSError, TypeError):
            for name in sorted(os.listdir(entry or ".")):
                if name.endswith((".dist-info", ".egg-info")):
                    package = _package(os.path.join(entry, name))
                    found.setdefault(package.name, package)  # as the first is imported
    return sorted(found.values())


def _package(folder: str) -> Package:
    name, version, *_ = *os.path.splitext(os.path.basename(folder))[0].split("-"), ""
    source = None
    if not version:  # as `setup.py develop` leaves it
        with contextlib.suppress(OSError, IndexError), open(f"{folder}/PKG-INFO", "rb") as file:
            version = re.findall(rb"\nVersion: (\S+)", file.read(4096))[0].decode(errors="replace")
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        with open(f"{folder}/direct_url.json", "rb") as file:
            origin = json.load(file)
        source = mask(re.sub(r"\?.*", "", origin["url"]))  # a query may be a signature
        if vcs := origin.get("vcs_info"):
            source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
    return Package(re.sub(r"[-_.]+", "-", name).lower(), version, source)
