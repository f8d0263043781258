"""How much room the store and the logs take, and how fast a desync is found in SQL."""

import io
from pathlib import Path

import numpy as np

from benchmarks.long_run import RANKS, LongRun
from benchmarks.results import Row
from benchmarks.simulation import Drift, Layout, SimulatedRun
from benchmarks.timing import interleave, seconds
from benchmarks.workspace import Workspace
from tracker.logs.chunks import write_chunks
from tracker.logs.folder import DataFolder
from tracker.store import Store
from tracker.store.schema import CHECKSUM_LISTS, NORM_LISTS

_RANKS, _PARAMETERS, _STEPS = 64, 300, 5210
_DRIFT = Drift(rank=37, step=5200)
_LONG_STEPS, _RUN_STEPS = 100_000, 20_480  # the stride has stopped growing by half of the latter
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


def disk(workspace: Workspace) -> list[Row]:
    return [_disk(workspace, "replicated"), _disk(workspace, "sharded")]


def _disk(workspace: Workspace, layout: Layout) -> Row:
    """The first steps of two ranks. The rest grow as their second half did, and as rank 1."""
    drift = Drift(rank=1, step=_RUN_STEPS - 100) if layout == "replicated" else None
    run = LongRun(workspace, layout, _RUN_STEPS, drift)
    run.train(_RUN_STEPS // 2)
    at_half = np.array(run.sizes())
    run.train(_RUN_STEPS // 2)
    run.finish()
    opened, sizes = Store(run.data), np.array(run.sizes())
    opened.sync()
    found = [(f.kind, f.step, len(f.parameters)) for f in opened.assessment(run.folder.id).findings]
    if found != ([("replica_desync", drift.step, 1)] if drift else []):
        raise RuntimeError(f"the detectors found {found}, and not {drift} alone")
    final = sizes + (sizes - at_half) * (_LONG_STEPS - _RUN_STEPS) / (_RUN_STEPS / 2)
    ranks = np.array([1, RANKS - 1])
    plain = final @ ranks / 1e9
    compressed = final * [_compressed_share(Path(log.path)) for log in run.logs] @ ranks / 1e9
    stored = _store_bytes(run.data, layout) * final.sum() / sizes.sum() / 1e9
    return Row(
        f"Disk for 100,000 steps of 300 tensors on 64 {layout} ranks",
        f"{plain + stored:.1f} GB while live, {compressed + stored:.1f} GB once ended",
        f"{stored:.1f} GB of it is the store; from {_RUN_STEPS:,} steps of 2 ranks",
        "≤ 5 GB",
        plain + stored <= 5,
    )


def _compressed_share(log: Path) -> float:
    size, packed = log.stat().st_size, io.BytesIO()
    with log.open("rb") as source:
        write_chunks(source, size, packed)
    return len(packed.getvalue()) / size


def _store_bytes(data: DataFolder, layout: Layout) -> float:
    """As for all the ranks. Replicas share their lists."""
    shared = {CHECKSUM_LISTS.name, NORM_LISTS.name} if layout == "replicated" else set()
    total = 0.0
    for path in (path for path in (data.path / "store").rglob("*") if path.is_file()):
        is_by_rank = path.suffix == ".parquet" and shared.isdisjoint(path.parts)
        total += path.stat().st_size * (RANKS / 2 if is_by_rank else 1)
    return total
