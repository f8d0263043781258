"""Peak memory. `getrusage` will not do: a new process starts from its parent's peak."""

from pathlib import Path


def peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
