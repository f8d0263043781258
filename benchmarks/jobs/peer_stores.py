"""Fills a peer's store with the runs whose pages are timed: `NAME FOLDER RUNS KEYS STEPS`.

Each of the three shapes is a project, experiment or folder of its own.
"""

import sys
from collections.abc import Iterator
from typing import Any

SWEEP_STEPS, KEY_STEPS = 20, 100
SHAPES = ("sweep", "keys", "long")

Run = tuple[str, str, dict[str, Any], list[dict[str, float]]]  # shape, name, config, each step's


def loss_at(step: int) -> float:
    return float(2 + 8 / (1 + step / 10) ** 0.5 + step * 7919 % 101 / 1000)


def config_of(number: int) -> dict[str, Any]:
    return {"lr": 10.0 ** -(2 + number % 5), "depth": 2 + number // 5 % 2, "seed": number // 10}


def key_names(count: int) -> list[str]:
    return [f"group{place // 10}/metric{place % 10}" for place in range(count)]


def runs(count: int, keys: int, steps: int) -> Iterator[Run]:
    def losses(steps: int) -> list[dict[str, float]]:
        return [{"loss": loss_at(step + 1)} for step in range(steps)]

    for number in range(count):
        yield "sweep", f"run{number}", config_of(number), losses(SWEEP_STEPS)
    names = list(enumerate(key_names(keys)))
    values = [{name: one["loss"] + place for place, name in names} for one in losses(KEY_STEPS)]
    yield "keys", "keys", {}, values
    yield "long", "long", {}, losses(steps)


def fill_mlflow(folder: str, wanted: Iterator[Run]) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    experiments = {one: client.create_experiment(one, f"{folder}/{one}") for one in SHAPES}
    for shape, name, config, steps in wanted:
        run = client.create_run(experiments[shape], run_name=name).info.run_id
        points = [Metric(k, v, at, at) for at, own in enumerate(steps, 1) for k, v in own.items()]
        client.log_batch(run, points, [Param(key, str(value)) for key, value in config.items()])
        client.set_terminated(run)


def fill_trackio(folder: str, wanted: Iterator[Run]) -> None:
    from trackio.sqlite_storage import SQLiteStorage

    for shape, name, config, steps in wanted:
        SQLiteStorage.bulk_log(shape, name, steps, range(1, len(steps) + 1), config=config)


def fill_tensorboard(folder: str, wanted: Iterator[Run]) -> None:
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import directory_check

    for shape, name, _, steps in wanted:
        directory_check(f"{folder}/{shape}/{name}")
        writer = EventsWriter(f"{folder}/{shape}/{name}/events")
        for step, own in enumerate(steps, 1):
            values = [{"tag": key, "simple_value": value} for key, value in own.items()]
            writer.write_event(Event(wall_time=step, step=step, summary={"value": values}))
        writer.close()


PEERS = {"Trackio": fill_trackio, "MLflow": fill_mlflow, "TensorBoard": fill_tensorboard}

if __name__ == "__main__":
    PEERS[sys.argv[1]](sys.argv[2], runs(*map(int, sys.argv[3:])))
