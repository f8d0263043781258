"""How much room the store and the logs take, and how fast a desync is found in SQL."""

import io
import os
from pathlib import Path
from unittest import mock

from benchmarks.results import Row
from benchmarks.simulation import Drift, SimulatedRun, parameter_rows
from benchmarks.timing import interleave, seconds
from benchmarks.workspace import Workspace
from tracker.logs.chunks import write_chunks
from tracker.logs.folder import DataFolder
from tracker.runners.probe.core import Probe, Step
from tracker.runners.probe.instruments.budget.strides import DAY_S
from tracker.runners.probe.instruments.budget.thinning import Budget
from tracker.store import Store

_RANKS, _PARAMETERS, _STEPS = 64, 300, 5210
_DRIFT = Drift(rank=37, step=5200)
_FIRST_STEP = """SELECT min(step) AS step FROM (
    SELECT step FROM model_checksums GROUP BY step HAVING min(digest) <> max(digest))"""
_PARAMETERS_AT = """SELECT parameter FROM checksums WHERE step = ?
    GROUP BY parameter HAVING min(digest) <> max(digest)"""


def store(workspace: Workspace) -> list[Row]:
    data = workspace.stored("checksums", _write_checksums)
    took = interleave({"query": lambda: seconds(lambda: _find_desync(data))}, rounds=5)["query"]
    files = (path for path in (data.path / "store").rglob("*") if path.is_file())
    each = sum(path.stat().st_size for path in files) / (_RANKS * _PARAMETERS * (_STEPS + 1))
    return [
        Row(
            "First desync among 100 million checksums", f"{took:.2f} s", "", "≤ 0.2 s", took <= 0.2
        ),
        Row("Store of 64 simulated replicas", f"{each:.2f} bytes a checksum", "", "≤ 1", each <= 1),
    ]


def _write_checksums(data: DataFolder) -> None:
    run = SimulatedRun(data, _RANKS, _PARAMETERS, ago=_STEPS, drift=_DRIFT)
    run.train(_STEPS)
    run.finish()


def _find_desync(data: DataFolder) -> None:
    opened = Store(data)
    [first] = opened.rows(_FIRST_STEP)
    parameters = opened.rows(_PARAMETERS_AT, [first["step"]])
    if (first["step"], len(parameters)) != (_DRIFT.step, 1):
        raise RuntimeError(f"the queries gave {first} and {parameters}, and not {_DRIFT}")


def logs(workspace: Workspace) -> list[Row]:
    """One rank's day, thinned by the real budget of a rank among 1,024."""
    data, ranks = workspace.new_data(), 1024
    run = SimulatedRun(data, 1, _PARAMETERS, ago=DAY_S)
    detailed, rows = 0, parameter_rows(_PARAMETERS)
    with (
        mock.patch.dict(os.environ, {"TRACKER_SIZE_CAP": "off"}, clear=True),
        mock.patch.object(Budget, "clock", staticmethod(lambda: run.steps)),
        mock.patch.object(Budget, "_log_size", lambda _: os.path.getsize(run.logs[0].path)),
    ):
        probe = Probe(str(workspace.new_data().path), [Budget])
        probe.take_rank((0, ranks))
        for number in range(1, DAY_S + 1):
            is_detailed = probe.instrument(Budget).details(Step(number, rows=rows))
            run.step(is_detailed)
            detailed += is_detailed
    run.finish()
    log, packed = Path(run.logs[0].path), io.BytesIO()
    with log.open("rb") as source:
        write_chunks(source, log.stat().st_size, packed)
    plain, compressed = (
        size * ranks / 1e9 for size in (log.stat().st_size, len(packed.getvalue()))
    )
    measured = (
        f"{plain:.1f} GB a day, {compressed:.1f} GB once compressed, with each parameter's "
        f"checksum kept on one step in {DAY_S / detailed:.0f}"
    )
    what = "Logs of 1,024 simulated ranks at one step a second"
    return [Row(what, measured, "", "≤ 50 GB a day", plain <= 50)]
