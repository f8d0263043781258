"""Works on a peer's store of many short runs.

`fill NAME FOLDER RUNS` makes it. `finish NAME FOLDER RUN` records one more run in a process that
has opened the store, and prints the CPU seconds. `query MLflow FOLDER RUN` prints a run's losses,
for which MLflow has no command.
"""

import sqlite3
import sys
import time
from typing import Any

PROJECT = "benchmark"
CONFIG = {"lr": 3e-4, "batch_size": 32, "optimizer": "AdamW", "seed": 1}
STEPS = 20


def logged_values() -> list[dict[str, float]]:
    losses = (2 + 8 / (1 + step / 10) ** 0.5 for step in range(STEPS))
    return [{"loss": loss, "accuracy": 1 / loss, "lr": 3e-4} for loss in losses]


class MLflow:
    def __init__(self, folder: str) -> None:
        from mlflow import MlflowClient

        self._database = f"{folder}/mlflow.db"
        self._client: Any = MlflowClient(f"sqlite:///{self._database}")

    def record(self, name: str) -> None:
        from mlflow.entities import Metric, Param

        run = self._client.create_run("0", run_name=name).info.run_id
        points = [
            Metric(key, value, step, step)
            for step, values in enumerate(logged_values())
            for key, value in values.items()
        ]
        self._client.log_batch(run, points, [Param(key, str(v)) for key, v in CONFIG.items()])
        self._client.set_terminated(run)

    def fill(self, runs: int) -> None:
        """Copies the rows of one run, since the client would take minutes."""
        self.record("run0")
        with sqlite3.connect(self._database) as database:
            for table in ("runs", "tags", "params", "metrics", "latest_metrics"):
                cursor = database.execute(f"SELECT * FROM {table}")
                rows, at = (
                    cursor.fetchall(),
                    [one[0] for one in cursor.description].index("run_uuid"),
                )
                copies = (
                    [{row[at]: f"{number:032x}", "run0": f"run{number}"}.get(v, v) for v in row]
                    for number in range(1, runs)
                    for row in rows
                )
                marks = ", ".join("?" * len(cursor.description))
                database.executemany(f"INSERT INTO {table} VALUES ({marks})", copies)

    def losses(self, name: str) -> list[float]:
        [run] = self._client.search_runs(["0"], f"attributes.run_name = '{name}'")
        return [point.value for point in self._client.get_metric_history(run.info.run_id, "loss")]


class Trackio:
    def __init__(self, folder: str) -> None:
        from trackio.sqlite_storage import SQLiteStorage

        self._storage: Any = SQLiteStorage

    def record(self, name: str) -> None:
        self._storage.bulk_log(PROJECT, name, logged_values(), range(STEPS), config=CONFIG)

    def fill(self, runs: int) -> None:
        for number in range(runs):
            self.record(f"run{number}")


PEERS: dict[str, type[MLflow | Trackio]] = {"MLflow": MLflow, "Trackio": Trackio}


def main() -> None:
    action, name, folder, argument = sys.argv[1:]
    peer = PEERS[name](folder)
    if action == "fill":
        peer.fill(int(argument))
    elif action == "query":
        print(*MLflow(folder).losses(argument), sep="\n")
    else:
        began = time.process_time()
        peer.record(argument)
        print(time.process_time() - began)


if __name__ == "__main__":
    main()
