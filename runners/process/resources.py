"""Samples how much CPU, memory and GPU the ranks use, from outside them."""

import contextlib
import csv
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping

import psutil

from .provenance import output_of

_MIB = 1 << 20

Gpus = Mapping[int, Collection[str]]  # by pid: the UUIDs of those that hold its parameters


class Resources:
    def __init__(self) -> None:
        self._nvidia_smi = shutil.which("nvidia-smi")
        self._metered: dict[int, psutil.Process] = {}

    def sample(
        self, processes: Iterable[psutil.Process], gpus: Callable[[], Gpus]
    ) -> dict[int, dict[str, float]]:
        """Values by pid. A share of CPU is measured between two samples, so the first has none."""
        earlier, self._metered = self._metered, {}
        samples: dict[int, dict[str, float]] = {}
        for process in processes:
            meter = earlier.get(process.pid, process)
            with contextlib.suppress(psutil.Error):
                cpu, memory = meter.cpu_percent(), meter.memory_info().rss
                if not memory:  # it has ended, and waits to be reaped
                    continue
                samples[meter.pid] = {"memory_bytes": memory}
                if meter.pid in earlier:
                    samples[meter.pid]["cpu_percent"] = cpu
                self._metered[meter.pid] = meter
        if samples and self._nvidia_smi:
            self._add_gpus(samples, gpus())
        return samples

    def _add_gpus(self, samples: dict[int, dict[str, float]], declared: Gpus) -> None:
        gpus = self._query("gpu", "uuid", "index", "utilization.gpu", "memory.used")
        users = self._query("compute-apps", "gpu_uuid", "pid", "used_memory")
        own = {(uuid, int(pid)): used for uuid, pid, used in users if pid.isdigit()}
        for uuid, index, percent, total in gpus:
            # In a container the driver gives the host's pids, so only the GPU's total is known.
            bare = uuid.removeprefix("GPU-")
            usage = {pid: total for pid in samples if bare in declared.get(pid, ())}
            usage |= {pid: own[uuid, pid] for pid in samples if (uuid, pid) in own}
            for pid, used in usage.items():
                if percent.isdigit():  # otherwise "[N/A]"
                    samples[pid][f"gpu.{index}.percent"] = int(percent)
                if used.isdigit():
                    samples[pid][f"gpu.{index}.memory_bytes"] = int(used) * _MIB

    def _query(self, subject: str, *columns: str) -> list[list[str]]:
        query = [f"--query-{subject}={','.join(columns)}", "--format=csv,noheader,nounits"]
        answer = output_of(str(self._nvidia_smi), *query) or ""
        rows = csv.reader(answer.splitlines(), skipinitialspace=True)
        return [row for row in rows if len(row) == len(columns)]
