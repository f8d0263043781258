"""Logs ten scalars a step with one tracker, or counts the steps that it has kept.

`log NAME FOLDER` reads numbers of steps from stdin, and answers each with the seconds in the calls.
`count NAME FOLDER` prints how many whole steps can be read back.
"""

import os
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Logger = Callable[[dict[str, float], int], object]
KEYS = [f"value{number}" for number in range(10)]
PAUSE_S = 0.01


def open_tracker(folder: Path) -> Logger:
    import tracker

    return tracker.init(project="benchmark").log


def count_tracker(folder: Path) -> int:
    import tracker

    return len(tracker.sql("FROM metrics WHERE key = ?", [KEYS[-1]]))


def open_wandb(folder: Path) -> Logger:
    import wandb

    quiet = wandb.Settings(
        console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
    )
    return wandb.init(project="benchmark", dir=folder, mode="offline", settings=quiet).log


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


def open_mlflow(folder: Path) -> Logger:
    import mlflow

    mlflow.start_run()
    return mlflow.log_metrics


def count_mlflow(folder: Path) -> int:
    import mlflow

    client = mlflow.MlflowClient()
    [run] = client.search_runs(["0"])
    return len(client.get_metric_history(run.info.run_id, KEYS[-1]))


def open_tensorboard(folder: Path) -> Logger:
    from tensorboardX import SummaryWriter

    writer = SummaryWriter(str(folder))

    def log(values: dict[str, float], step: int) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return log


def count_tensorboard(folder: Path) -> int:
    return next(folder.glob("events.*")).read_bytes().count(KEYS[-1].encode())


TRACKERS: dict[str, tuple[Callable[[Path], Logger], Callable[[Path], int]]] = {
    "tracker": (open_tracker, count_tracker),
    "W&B": (open_wandb, count_wandb),
    "Trackio": (open_trackio, count_trackio),
    "MLflow": (open_mlflow, count_mlflow),
    "TensorBoard": (open_tensorboard, count_tensorboard),
}


def serve(log: Logger) -> None:
    step = 0
    for line in sys.stdin:
        spent = 0.0
        for _ in range(int(line)):
            time.sleep(PAUSE_S)
            step += 1
            values = {key: 1 / (step + place) for place, key in enumerate(KEYS)}
            began = time.perf_counter()
            log(values, step)
            spent += time.perf_counter() - began
        print(f"seconds {spent}", flush=True)


def main() -> None:
    action, name, folder = sys.argv[1:]
    os.chdir(folder)
    os.environ.update(dict.fromkeys(("TRACKER_DIR", "TRACKIO_DIR", "WANDB_CACHE_DIR"), folder))
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    start, count = TRACKERS[name]
    if action == "log":
        serve(start(Path(folder)))
    else:
        print(count(Path(folder)))


if __name__ == "__main__":
    main()
