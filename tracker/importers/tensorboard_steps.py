"""Gives each value in a TensorBoard writer's files its step, once resumes and restarts are read."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracker.analysis import phrases
from tracker.importers import groups, tfevents
from tracker.importers.groups import Index, Mask, Steps
from tracker.importers.repeated_steps import abandoned, steps_by_key
from tracker.importers.source_run import ImportContext
from tracker.logs.metric_values import NO_STEP

_NO_SERIES = -1  # of hyperparameters, which have no step


class Tagged(NamedTuple):
    path: Path
    batch: tfevents.Batch
    tags: list[str]  # one for each form, as are the plugins
    plugins: list[bytes]
    series: Index  # for each value: the number of its tag


class Reading:
    """Reads the files more than once, to keep in memory only the tags whose steps do not rise."""

    def __init__(self, files: Sequence[Path]) -> None:
        # What a file gains after the first pass waits for the next import.
        self._sizes = {path: path.stat().st_size for path in files}
        self._numbers: dict[str, int] = defaultdict(lambda: len(self._numbers))

    def with_steps(self, context: ImportContext) -> Iterator[tuple[Tagged, Steps]]:
        """A value has `NO_STEP` where a later writer went back before it."""
        is_irregular = self._irregular()
        renumbered = self._renumbered(is_irregular, context) if is_irregular.any() else None
        for tagged in self._batches(context):
            steps = np.where(tagged.series == _NO_SERIES, 0, tagged.batch.steps)
            if renumbered is not None:
                at = np.flatnonzero(is_irregular[tagged.series])
                steps[at], renumbered = renumbered[: len(at)], renumbered[len(at) :]
            yield tagged, steps

    def _batches(self, context: ImportContext = tfevents.SILENT) -> Iterator[Tagged]:
        known: dict[str, bytes] = {}  # a writer may name a tag's plugin only the first time
        for path, size in self._sizes.items():
            for batch in tfevents.batches(path, size, context):
                tags, plugins, series = [], [], []
                for value in batch.forms:
                    tags.append(tag := value.tag.decode(errors="replace"))
                    known[tag] = plugin = value.metadata.plugin.name or known.get(tag, b"")
                    plugins.append(plugin)
                    series.append(_NO_SERIES if plugin == b"hparams" else self._numbers[tag])
                yield Tagged(path, batch, tags, plugins, np.array(series, np.int32)[batch.form_of])

    def _irregular(self) -> Mask:
        """For each tag, and last for `_NO_SERIES`: whether any of its steps fails to rise."""
        last, found = np.zeros(0, np.int64), set()
        for _, batch, _, _, series in self._batches():
            if batch.purge_step is not None:
                found.update(np.flatnonzero(last >= batch.purge_step).tolist())
            last = np.append(last, np.full(len(self._numbers) - len(last), NO_STEP))
            at = np.flatnonzero(series != _NO_SERIES)
            at = at[groups.in_order(series[at])]
            tags, steps = series[at], batch.steps[at]
            is_first = groups.changes(tags)
            found.update(tags[steps <= np.where(is_first, last[tags], np.roll(steps, 1))].tolist())
            np.maximum.at(last, tags, steps)
        return np.isin(np.arange(len(last) + 1), list(found))

    def _renumbered(self, is_chosen: Mask, context: ImportContext) -> Steps:
        """The steps of the chosen tags' values, in the order of the files."""
        parts, count = [], 0
        purges: list[tuple[int, int]] = []  # each a position and a step
        resumes: dict[int, list[tuple[int, int]]] = defaultdict(list)
        ends: dict[int, tuple[Path, float]] = {}  # where and when each tag was last written
        opened: dict[Path, float] = {}
        shared: set[int] = set()
        for path, batch, _, _, series in self._batches():
            opened[path] = opened.get(path) or batch.opened
            if batch.purge_step is not None:
                purges.append((count, batch.purge_step))
            at = np.flatnonzero(is_chosen[series])
            tags, steps = series[at], batch.steps[at]
            for own in groups.members(groups.numbered(tags)):
                tag, first = tags.item(own[0]), own.item(0)
                file, end = ends.get(tag, (path, math.inf))
                # A writer that began before the last had ended is another rank, and no resume.
                if file != path and end <= opened[path]:
                    resumes[tag].append((count + first, steps.item(first)))
                elif file != path:
                    shared.add(tag)
                ends[tag] = path, batch.times.item(at[own[-1]])
            forms = np.array([hash(form.SerializeToString()) for form in batch.forms], np.int64)
            parts.append((tags, steps, forms[batch.form_of[at]] ^ batch.numbers[at].view(np.int64)))
            count += len(at)
        tags, steps, hashes = map(np.concatenate, zip(*parts, strict=True))
        parts.clear()
        names, folder = list(self._numbers), next(iter(self._sizes)).parent
        is_gone, kept = abandoned(steps, purges), {}
        for tag, own in enumerate(groups.members(tags)):
            resumed = [(int(own.searchsorted(position)), step) for position, step in resumes[tag]]
            is_gone[own] |= abandoned(steps[own], resumed)
            kept[names[tag]] = own[~is_gone[own]]
        if len(dropped := steps[is_gone]):
            context.note(
                f"{folder}: a later event file goes back to step {dropped.min()}. As in "
                f"TensorBoard, it replaces {phrases.count(len(dropped), 'earlier value')}."
            )
        return steps_by_key(kept, steps, hashes, str(folder), context, {names[n] for n in shared})
