"""Tries tracker on a real GPU, with nothing but torch: `python -m benchmarks.gpu [FOLDER]`."""

import importlib
import sys
import tempfile
from pathlib import Path

from tracker.runners import gpu_check
from tracker.runners.gpu_check import table


def main(folder: Path) -> int:
    if (folder / "runs").exists():
        sys.exit(f"{folder} holds runs already; name a new folder.")
    try:
        gpu_check.record(sys.executable, folder, lambda line: print(line, file=sys.stderr))
    except gpu_check.NoGpu as error:
        sys.exit(str(error))
    try:
        judge = importlib.import_module("tracker.launch.doctor").alarms
    except ModuleNotFoundError:  # one of tracker's dependencies
        judge = None
    rows = table.rows(folder, judge)
    print(table.text(folder, rows))
    print(f"To judge it on another machine: tracker doctor --gpu-logs {folder}")
    return any(row.verdict == table.FAILED for row in rows)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="gpu-check-"))))
