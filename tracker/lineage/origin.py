"""Concludes who wrote a checkpoint, whether it is whole, and which findings came before it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.analysis.majority import group_by
from tracker.lineage.files import CheckpointFile, read_checkpoint
from tracker.store import Store, lineage
from tracker.store.files import digest_of_all
from tracker.store.lineage import Load, Save


@dataclass(frozen=True)
class EarlierFinding:
    run_id: str
    name: str
    finding: Finding


@dataclass
class Origin:
    """Of the files that one step wrote, or of one file that no run is known to have written."""

    files: list[Path]
    problems: list[str]  # why it is not whole
    save: Save | None = None
    name: str | None = None  # of the run of `save`, or of `closest`
    # Without a `save`: the one that shares most tensors, or that was written to this path.
    closest: Save | None = None
    others: list[str] = field(default_factory=list)  # files of that step with tensors that it lacks
    findings: list[EarlierFinding] = field(default_factory=list)
    ancestors: list[Load] = field(default_factory=list)  # the nearest first
    loaded_by: list[Load] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return 1 if self.problems else 0 if self.save else 3


class _Runs:
    """Asks the store about a run once, however many of the checkpoints it wrote."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.row, self.assessment = cache(store.run), cache(store.assessment)
        self.lineage = cache(partial(lineage.of_run, store))


def origins(store: Store, path: Path) -> list[Origin]:
    files = read_checkpoint(Path(os.path.abspath(path)))  # as the probe spells paths
    store.sync()
    closest = lineage.closest_saves(store, {str(file.path): file.digests for file in files})
    saves = {file.path: closest[str(file.path)] for file in files}
    runs = _Runs(store)
    writers = _writers(store, files, saves)

    def step_of(file: CheckpointFile) -> tuple[str, int, int] | None:
        save = writers.get(file.path)
        return (save.run_id, save.attempt, save.train_step) if save else None

    steps = group_by(files, step_of)
    strangers = steps.pop(None, [])
    found = [_of_step(runs, own, [writers[file.path] for file in own]) for own in steps.values()]
    for origin in found if path.is_dir() else ():
        folder = Path(os.path.commonpath([file.parent for file in origin.files]))
        if sum(folder in one.files[0].parents for one in found) == 1:
            _judge_folder(origin, [file for file in strangers if folder in file.path.parents])
            strangers = [file for file in strangers if folder not in file.path.parents]
    return found + [_of_stranger(runs, file, saves[file.path]) for file in strangers]


def _writers(
    store: Store, files: list[CheckpointFile], saves: dict[Path, list[Save]]
) -> dict[Path, Save]:
    """A file of frozen weights is the same at every step, so its neighbours decide."""
    possible = {file.path: _exact(file, saves[file.path]) for file in files}
    writers: dict[Path, Save] = {}
    neighbours: dict[Path, Save] = {}  # by folder
    for file in sorted(files, key=lambda file: len(possible[file.path])):
        if own := possible[file.path]:
            neighbour = neighbours.setdefault(file.path.parent, own[0])
            if len(own) > 1 and own[0].path != str(file.path) and neighbour is not own[0]:
                own = _exact(file, lineage.saves_beside(store, neighbour, file.digests)) or own
            writers[file.path] = own[0]
    return writers


def _exact(file: CheckpointFile, saves: list[Save]) -> list[Save]:
    """A save that the file merely contains, such as of a frozen base, did not write it."""
    digest = digest_of_all(file.digests)
    return [s for s in saves if not s.missing and (s.bytes == file.bytes or s.digest == digest)]


def _of_step(runs: _Runs, files: list[CheckpointFile], saves: list[Save]) -> Origin:
    save = saves[0]
    problems = [damage for file in files for damage in file.damage]
    origin = Origin([file.path for file in files], problems, save, runs.row(save.run_id).name)
    digests = set().union(*(file.digests for file in files))
    beside = lineage.saves_beside(runs.store, save, digests)
    paths = {one.path for one in saves} | {one.path for one in beside if not one.missing}
    origin.others = sorted({one.path for one in beside} - paths)
    origin.ancestors = list(_ancestors(runs, save))
    origin.loaded_by = [
        load
        for load in runs.lineage(save.run_id).loaded_by
        if (load.source_attempt, load.source_train_step) == (save.attempt, save.train_step)
        and load.source_path in paths
    ]
    places = [(a.source_run_id, a.source_attempt, a.source_train_step) for a in origin.ancestors]
    for run_id, attempt, step in [*reversed(places), (save.run_id, save.attempt, save.train_step)]:
        if run_id is None or step is None:
            continue
        run = runs.assessment(run_id)
        for finding in run.findings:
            if not finding.is_alarm or finding.attempt != attempt:
                continue
            about = finding.evidence.get("saves")
            if about is None and finding.step is not None and finding.step <= step:
                origin.findings.append(EarlierFinding(run_id, run.description.name, finding))
            elif (run_id, attempt) == (save.run_id, save.attempt) and any(
                [step, one.path] in map(list, about or ()) for one in saves
            ):
                problems.append(f"{finding.kind} [{finding.id}]: {finding.summary}")
    return origin


def _ancestors(runs: _Runs, save: Save) -> Iterator[Load]:
    """The checkpoint that its attempt started from, the one that that started from, and so on."""
    place: tuple[str | None, int | None] = save.run_id, save.attempt
    seen = set()
    while place[0] and place not in seen:
        seen.add(place)
        loads = runs.lineage(place[0]).loaded
        first = [load for load in loads if load.attempt == place[1] and not load.train_step]
        if not first:
            return
        # A resume usually follows the load of a pretrained model, and replaces its weights.
        yield (load := max(reversed(first), key=lambda load: load.source_run_id is not None))
        place = load.source_run_id, load.source_attempt


def _judge_folder(origin: Origin, strangers: list[CheckpointFile]) -> None:
    """One step's folder holds files without weights too, such as an optimizer's."""
    origin.problems += [damage for file in strangers for damage in file.damage]
    folder = os.path.dirname(origin.save.path) if origin.save and origin.save.bytes else None
    if lost := [path for path in origin.others if os.path.dirname(path) == folder]:
        names = phrases.listed([os.path.basename(path) for path in lost])
        origin.problems.append(f"It lacks the weights that were saved with it in {names}.")
        origin.others = [path for path in origin.others if path not in lost]


def _of_stranger(runs: _Runs, file: CheckpointFile, saves: list[Save]) -> Origin:
    similar = (save for save in saves if 2 * len(save.missing) <= save.tensors)
    here = [save for save in saves if save.path == str(file.path)]
    closest = max(here, key=lambda save: save.time, default=None) or next(similar, None)
    name = runs.row(closest.run_id).name if closest else None
    return Origin([file.path], file.damage, name=name, closest=closest)
