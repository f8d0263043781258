"""Fills a peer's store with runs, or times the query behind its chart of the longest one.

`fill NAME FOLDER LENGTHS` takes a JSON list of each run's steps. `curve NAME FOLDER` prints
the seconds, without those of imports and of opening the store.
"""

import json
import sys
import time
from collections.abc import Callable, Sized
from typing import Any

PROJECT = "benchmark"


def losses(steps: int) -> list[float]:
    return [2 + 8 / (1 + step / 10) ** 0.5 for step in range(steps)]


def mlflow_client(folder: str) -> Any:
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{folder}/mlflow.db")


def fill_mlflow(folder: str, lengths: list[int]) -> None:
    from mlflow.entities import Metric, Param

    client = mlflow_client(folder)
    for number, steps in enumerate(lengths):
        run = client.create_run("0", run_name=f"run{number}").info.run_id
        points = [Metric("loss", loss, step, step) for step, loss in enumerate(losses(steps))]
        client.log_batch(run, points, [Param("lr", "0.0003")])
        client.set_terminated(run)


def curve_mlflow(folder: str) -> Callable[[], Sized]:
    client = mlflow_client(folder)
    [run] = client.search_runs(["0"], "attributes.run_name = 'run0'")
    history = client._tracking_client.store.get_metric_history_bulk_interval
    return lambda: history([run.info.run_id], "loss", 320, None, None)


def fill_trackio(folder: str, lengths: list[int]) -> None:
    from trackio.sqlite_storage import SQLiteStorage

    for number, steps in enumerate(lengths):
        points = [{"loss": loss} for loss in losses(steps)]
        SQLiteStorage.bulk_log(PROJECT, f"run{number}", points, range(steps), config={"lr": 3e-4})


def curve_trackio(folder: str) -> Callable[[], Sized]:
    from trackio.sqlite_storage import SQLiteStorage

    return lambda: SQLiteStorage.get_logs(PROJECT, "run0", max_points=3000)


PEERS = {"MLflow": (fill_mlflow, curve_mlflow), "Trackio": (fill_trackio, curve_trackio)}


def main() -> None:
    action, name, folder = sys.argv[1:4]
    fill, curve = PEERS[name]
    if action == "fill":
        fill(folder, json.loads(sys.argv[4]))
        return
    query = curve(folder)
    began = time.perf_counter()
    if not len(query()):
        sys.exit("the run has no points")
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main()
