"""Compares the buffers that two runs have under one name and shape."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracker.compare.measurements import Measurements
from tracker.compare.outputs import renamed, renamings
from tracker.compare.recording import Recording, weight_tolerance
from tracker.compare.sketch import Sketch, distance, stored_records
from tracker.runners.probe.events import SketchedBuffer
from tracker.runners.probe.sketches.definition import matrix_shape

_FLOOR = 0.01  # of the module's largest buffer: a running mean can be nothing but rounding error
_AFTER_A_PASS = 2  # times the tolerance of gradients: a variance is a square
_SYNCED = "SyncBatchNorm"

_Held = dict[str, dict[int, tuple[SketchedBuffer, Sketch]]]  # by name and rank


@dataclass(frozen=True)
class BufferDifference:
    name: str
    step: int
    distance: float
    tolerance: float
    ranks: tuple[int, ...]
    is_constant: bool  # in the reference
    is_local: bool  # it may follow the part of the batch, or of the sequence, that a rank sees


def buffers_in_training(runs: Measurements) -> list[BufferDifference]:
    """At the steps whose gradients can be judged."""
    strict = runs.tolerances.strict
    limits = {runs.steps[at]: _AFTER_A_PASS * float(strict[at]) for at in runs.judged}
    return list(differing_buffers(runs, limits))


def differing_buffers(
    runs: Measurements, limits: dict[int, float], same_batches: bool = False
) -> Iterator[BufferDifference]:
    """At each step of `limits`, which gives how far a statistic may differ.

    With `same_batches`, the first rank of each run is known to have seen the same samples.
    """
    reference, candidate = runs.reference, runs.candidate
    names = renamings(runs.matching.pairs)
    ours = {
        step: _held(reference, step, {})
        for step in limits
        if any(step in log.buffers for log in candidate.ranks.values())
    }
    recorded = {step for log in reference.ranks.values() for step in log.buffers}
    changing = _changing([_held(reference, step, {}) for step in sorted(recorded)])
    for step in ours:
        floors: dict[str, float] = {}
        for name, held in ours[step].items():
            module, sketch = name.rpartition(".")[0], held[min(held)][1]
            typical = np.nan_to_num(sketch.norm(), posinf=0) / math.sqrt(sketch.size)
            floors[module] = max(floors.get(module, 0), float(typical))
        for name, theirs in _held(candidate, step, names).items():
            if not (own := ours[step].get(name)):
                continue
            row, sketch = own[min(own)]
            is_constant = name not in changing
            floor = _FLOOR * floors[name.rpartition(".")[0]] * math.sqrt(sketch.size)
            gaps = {
                rank: float(np.nan_to_num(distance(sketch, other), nan=np.inf, posinf=np.inf))
                / (max(float(sketch.magnitude()), floor) or 1)
                for rank, (alike, other) in theirs.items()
                if tuple(alike.shape) == tuple(row.shape) and np.isfinite(sketch.norm())
                if not same_batches or rank == min(own)
            }
            cast = weight_tolerance(row.dtype, theirs[min(theirs)][0].dtype)
            tolerance = cast + (runs.precision.tolerance if is_constant else limits[step])
            if ranks := tuple(rank for rank, gap in gaps.items() if gap > tolerance):
                is_shared = _is_shared(runs, (own, theirs), is_constant)
                found = name, step, max(gaps.values()), tolerance, ranks
                yield BufferDifference(*found, is_constant, not (same_batches or is_shared))


def _is_shared(
    runs: Measurements,
    sides: tuple[dict[int, tuple[SketchedBuffer, Sketch]], ...],
    is_constant: bool,
) -> bool:
    """Whether it should be the same however the work is split. DDP's copy of rank 0's is not."""
    if is_constant:
        return all(len({one.values.tobytes() for _, one in held.values()}) == 1 for held in sides)
    return runs.reference.backward_passes == runs.candidate.backward_passes and all(
        run.world_size == 1 or all(row.module == _SYNCED for row, _ in held.values())
        for run, held in zip(runs.sides.values(), sides, strict=True)
    )


def _changing(steps: list[_Held]) -> set[str]:
    """All but those that were seen twice, and were the same each time."""
    seen: dict[str, list[bytes]] = {}
    for held in steps:
        for name, own in held.items():
            seen.setdefault(name, []).append(own[min(own)][1].values.tobytes())
    return {name for name, own in seen.items() if len(own) < 2 or len(set(own)) > 1}


def _held(run: Recording, step: int, names: dict[int, dict[str, str]]) -> _Held:
    found: _Held = {}
    for rank, log in run.ranks.items():
        rows, packed = log.buffers.get(step, ([], ""))
        counts = Counter(row.name for row in rows)  # two models may have the same
        for position, record in zip(*stored_records(packed), strict=True):
            if position < len(rows) and counts[(row := rows[position]).name] == 1:
                sketch = Sketch.from_records(matrix_shape(row.shape), record, np.array(True))
                if (name := renamed(row.name, names.get(rank))) is not None:
                    found.setdefault(name, {})[rank] = row, sketch
    return found
