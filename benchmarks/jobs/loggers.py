"""Logs scalars with one tracker, or counts the steps that it has kept.

`log NAME FOLDER KEYS` reads `CALLS KIND WITH_STEP` from stdin, and prints the seconds in them.
`count NAME FOLDER KEYS` prints how many whole steps can be read back.
"""

import functools
import importlib
import os
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Logger = Callable[[dict[str, Any], int | None], object]
LAST_KEY = "value/last"
KINDS = ("float", "numpy", "torch")
PAUSE_S = 0.01


def open_tracker(folder: Path) -> Logger:
    import tracker

    return tracker.init(project="benchmark").log


def count_tracker(folder: Path) -> int:
    import tracker

    return len(tracker.sql("FROM metrics WHERE key = ?", [LAST_KEY]))


def open_wandb(folder: Path) -> Logger:
    import wandb

    quiet = wandb.Settings(
        console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
    )
    run = wandb.init(project="benchmark", dir=folder, mode="offline", settings=quiet)
    return functools.partial(
        run.log, commit=True
    )  # or a call with no step would join the one before


def count_wandb(folder: Path) -> int:
    """Its file is a LevelDB log: blocks of 32 KiB, in which a record may come in pieces."""
    from wandb.proto import wandb_internal_pb2

    protocol: Any = wandb_internal_pb2
    data = next(folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    at, record, steps = 7, b"", 0
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4) and at <= len(data):  # a whole record, or its last piece
            steps += protocol.Record.FromString(record).HasField("history")
            record = b""
        if (room := -at % 32768) < 7:
            at += room
    return steps


def open_trackio(folder: Path) -> Logger:
    import trackio

    trackio.init("benchmark", "run", auto_log_gpu=False, auto_log_cpu=False, capture_console=False)
    return trackio.log


def count_trackio(folder: Path) -> int:
    from trackio.sqlite_storage import SQLiteStorage

    return len(SQLiteStorage.get_logs("benchmark", "run"))


def open_tensorboard(folder: Path) -> Logger:
    from tensorboardX import SummaryWriter

    writer = SummaryWriter(str(folder))

    def log(values: dict[str, Any], step: int | None) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return log


def count_tensorboard(folder: Path) -> int:
    return next(folder.glob("events.*")).read_bytes().count(LAST_KEY.encode())


TRACKERS: dict[str, tuple[Callable[[Path], Logger], Callable[[Path], int]]] = {
    "tracker": (open_tracker, count_tracker),
    "W&B": (open_wandb, count_wandb),
    "Trackio": (open_trackio, count_trackio),
    "TensorBoard": (open_tensorboard, count_tensorboard),
}


def _scalar_type(kind: str) -> Callable[[float], Any]:
    if kind == "float":
        return float
    return getattr(importlib.import_module(kind), "float32" if kind == "numpy" else "tensor")


def serve(log: Logger, keys: list[str]) -> None:
    step = 0
    for line in sys.stdin:
        calls, kind, with_step = line.split()
        spent, scalar = 0.0, _scalar_type(kind)
        for _ in range(int(calls)):
            time.sleep(PAUSE_S)
            step += 1
            values = {key: scalar(1 / (step + place)) for place, key in enumerate(keys)}
            given = step if with_step == "True" else None
            began = time.perf_counter()
            log(values, given)
            spent += time.perf_counter() - began
        print(f"seconds {spent}", flush=True)


def main() -> None:
    action, name, folder, keys = sys.argv[1:]
    os.chdir(folder)
    os.environ.update(dict.fromkeys(("TRACKER_DIR", "TRACKIO_DIR", "WANDB_CACHE_DIR"), folder))
    start, count = TRACKERS[name]
    if action == "log":
        sys.path.append(os.environ["TORCH_FOLDER"])  # the peers have no torch of their own
        serve(start(Path(folder)), [*(f"value/{n}" for n in range(int(keys) - 1)), LAST_KEY])
    else:
        print(count(Path(folder)))


if __name__ == "__main__":
    main()
