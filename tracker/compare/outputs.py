"""Compares what modules returned, to name the first at which two forward passes differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from tracker.compare.layouts import groupings
from tracker.compare.matching import Pair
from tracker.compare.recording import Recording
from tracker.compare.sketch import Sketch, joined, relative_distance, stored_records
from tracker.runners.probe.sketches.definition import INPUT

_CARRIED = 50  # an error does not grow more than this on its way to the last module


@dataclass(frozen=True)
class OutputDistances:
    distances: dict[str, float]  # by the reference's name, in the order of their return
    tolerance: float
    same_input: bool
    random: bool
    reaches_the_end: bool  # of the reference's pass
    drifted: frozenset[str] = frozenset()  # modules whose own weights have come apart

    @property
    def first(self) -> str | None:
        """The first module that differs, if the difference reaches the last."""
        distances = list(self.distances.values())
        if (last := distances[-1]) <= self.tolerance:
            return None
        least = max(self.tolerance, min(last, 1) / _CARRIED)
        following = [*distances[1:], last]
        # Adam walks a key bias at random, which changes one module's output and no later one's.
        return next(
            name
            for (name, distance), after in zip(self.distances.items(), following, strict=True)
            if distance > least and (name not in self.drifted or after > self.tolerance)
        )

    @property
    def is_comparable(self) -> bool:
        """A first module that agrees shows that the inputs do."""
        begins_alike = next(iter(self.distances.values())) <= self.tolerance
        return self.first is None or (not self.random and (self.same_input or begins_alike))


def module_name(name: str) -> str:
    return name or "the model itself"


def evaluated_steps(run: Recording) -> set[int]:
    events = (event for rank in run.ranks.values() for event in rank.outputs)
    return {event.step for event in events if not event.training}


def compare_outputs(
    runs: tuple[Recording, Recording],
    pairs: Sequence[Pair],
    step: int,
    training: bool,
    tolerance: float,
) -> OutputDistances | None:
    ours = _outputs(runs[0], step, training, {})
    theirs = _outputs(runs[1], step, training, renamings(pairs))
    given, taken = ours.pop(INPUT, []), theirs.pop(INPUT, [])
    same_input = min(_distances(given, taken, some=True), default=np.inf) <= tolerance
    for side in (ours, theirs):
        if len({len(held) for held in side.values()}) > 1:
            side.pop("", None)  # each stage has a root of its own
    found = {name: list(_distances(ours[name], theirs[name])) for name in ours if name in theirs}
    distances = {name: min(options) for name, options in found.items() if options}
    events = (event for run in runs for rank in run.ranks.values() for event in rank.outputs)
    random = any(e.random for e in events if (e.step, e.training) == (step, training))
    ends = not distances.keys().isdisjoint(list(ours)[-2:])
    return OutputDistances(distances, tolerance, same_input, random, ends) if distances else None


def renamings(pairs: Sequence[Pair]) -> dict[int, dict[str, str]]:
    """For each rank whose modules were renamed, the reference's names for those it can tell."""
    names: dict[int, dict[str, str]] = {}
    for pair in pairs:
        if pair.candidate.name in pair.reference.row.aliases or len(pair.names) > 1:
            continue
        ours, theirs = pair.reference.name.split("."), pair.candidate.name.split(".")
        while ours and theirs and (ours.pop() == theirs.pop()) and ours and theirs:
            for rank in pair.candidate.ranks:
                names.setdefault(rank, {}).setdefault(".".join(theirs), ".".join(ours))
    return {rank: own for rank, own in names.items() if any(a != b for a, b in own.items())}


def renamed(name: str, names: dict[str, str] | None) -> str | None:
    if names is None or name in (INPUT, ""):
        return name
    head, tail = name, ""
    while head and head not in names:
        head, _, last = head.rpartition(".")
        tail = f".{last}{tail}"
    if head:
        return names[head] + tail
    return None if any(part.isdigit() for part in name.split(".")) else name


def _outputs(
    run: Recording, step: int, training: bool, names: dict[int, dict[str, str]]
) -> dict[str, list[Sketch]]:
    """By module, each rank's outputs in all the step's passes, as one matrix."""
    found: dict[str, list[Sketch]] = {}
    for rank, log in run.ranks.items():
        calls: dict[str, list[Sketch]] = {}
        for event in log.outputs:
            if (event.step, event.training) == (step, training):
                for position, record in zip(*stored_records(event.sketches), strict=True):
                    own, rows, columns, _ = event.modules[position]
                    if (name := renamed(own, names.get(rank))) is not None:
                        sketch = Sketch.from_records((rows, columns), record, np.array(True))
                        calls[name] = [*calls.pop(name, ()), sketch]  # ordered by its last call
        for name, sketches in calls.items():
            found.setdefault(name, []).append(_stacked(sketches))
    return found


def _stacked(sketches: Sequence[Sketch]) -> Sketch:
    """Samples may come in any order. Where widths differ, only sums and norms are left."""
    size, widths = sum(sketch.size for sketch in sketches), {s.shape[1] for s in sketches}
    width = max(widths) if len(widths) == 1 else 1
    left = 0 if len(widths) == 1 else None
    return joined([sketch.placed((size // width, width), None, left) for sketch in sketches])


def _distances(ours: list[Sketch], theirs: list[Sketch], some: bool = False) -> Iterator[float]:
    """For each way of joining the ranks that has the right size. `some`: of the best replica."""
    wholes = [replicas[0] for replicas in _wholes(ours)]
    for replicas in _wholes(theirs):
        for whole in wholes:
            gaps = [_distance(whole, replica) for replica in replicas if replica.size == whole.size]
            if gaps and (some or len(gaps) == len(replicas)):
                yield min(gaps) if some else max(gaps)


def _distance(ours: Sketch, theirs: Sketch) -> float:
    if ours.shape != theirs.shape:
        theirs = theirs.placed(ours.shape, None, None)
    return float(np.nan_to_num(relative_distance(ours, theirs), nan=np.inf, posinf=np.inf))


def _wholes(held: list[Sketch]) -> Iterator[list[Sketch]]:
    """Ranks hold other samples or features of an output, or terms of it before an all-reduce."""
    for groups in groupings(len(held)):
        members = [[held[index] for index in group] for group in groups]
        yield [_stacked(group) for group in members]
        for across in groupings(len(groups[0]))[1:]:
            terms = [[[group[index] for index in line] for line in across] for group in members]
            line = terms[0][0]
            same_shape = len({sketch.shape for sketch in line}) == 1
            if same_shape and not np.allclose(line[0].values, line[1].values):
                yield [_stacked([reduce(add, line) for line in lines]) for lines in terms]
