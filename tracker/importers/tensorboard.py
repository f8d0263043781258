"""Reads TensorBoard's folders of event files as runs."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tracker.analysis import phrases
from tracker.importers import lightning, tfevents
from tracker.importers.groups import Index
from tracker.importers.source_run import SPLITS, ImportContext, Media, Record, SourceRun
from tracker.importers.tensorboard_steps import Reading, Tagged
from tracker.importers.text import readable
from tracker.logs.metric_values import NO_STEP, MetricValues

_PNG = b"\x89PNG\r\n\x1a\n"
_SAMPLE = 1000  # values read of a folder to tell what wrote it
_TIMESTAMP = re.compile(r"\d{9,}(\.\d+)?")  # the name that `add_hparams` gives by default


def is_event_file(name: str) -> bool:
    return "tfevents" in name


@dataclass(frozen=True)
class Part:
    """The event files of one folder. A writer spreads a run over several."""

    files: Sequence[Path]
    key: str = "{}"  # what a tag becomes in the run, with the tag in place of the braces
    is_result: bool = False  # written by `add_hparams`


def group_folders(folders: Mapping[Path, Sequence[Path]]) -> dict[Path, list[Part]]:
    """From the event files in each folder to the parts of each run, by the run's folder."""
    runs: dict[Path, list[Part]] = {}
    trials: dict[Path, list[Path]] = defaultdict(list)
    for folder, files in sorted(folders.items()):
        writer = next((parent for parent in folder.parents if parent in runs), None)
        if writer and (key := _add_scalars_key(folder.relative_to(writer), files)):
            runs[writer].append(Part(files, key))
            continue
        runs[folder] = [Part(files)]
        if writer and _is_trial(files):
            trials[writer].append(folder)
    for writer, (trial, *others) in trials.items():
        has_own = _has_values(runs[writer])
        if not others and (has_own or _TIMESTAMP.fullmatch(trial.name)):
            runs[writer].append(Part(runs.pop(trial)[0].files, is_result=True))
        elif not has_own:
            del runs[writer]
    # Keras, and many scripts, give each split a writer of its own.
    splits = defaultdict(list)
    for folder, parts in runs.items():
        if folder.name in SPLITS and len(parts) == 1:
            splits[folder.parent].append(folder)
    for parent, children in splits.items():
        has_train = any(child.name.startswith("train") for child in children)
        if has_train and (len(children) > 1 or parent in runs):
            parts = [Part(runs.pop(child)[0].files, f"{child.name}/{{}}") for child in children]
            runs.setdefault(parent, []).extend(parts)
    return runs


def _add_scalars_key(relative: Path, files: Sequence[Path]) -> str | None:
    """`add_scalars("loss", {"val": ...})` writes the tag `loss` in `loss_val`, or in `loss/val`."""
    tags = {value.tag for value in itertools.islice(_values(files), _SAMPLE)}
    if len(tags) != 1:
        return None
    tag, name = tags.pop().decode(errors="replace"), relative.as_posix()
    is_named_after_tag = name.startswith((f"{tag.replace('/', '_')}_", f"{tag}/"))
    return f"{{}}/{name[len(tag) + 1 :]}" if is_named_after_tag else None


def _is_trial(files: Sequence[Path]) -> bool:
    """`add_hparams` writes the settings and each result once, and no curve."""
    values = list(itertools.islice(_values(files), _SAMPLE))
    has_settings = any(value.metadata.plugin.name == b"hparams" for value in values)
    return has_settings and len({value.tag for value in values}) == len(values)


def runs(parts: Sequence[Part], name: str, context: ImportContext) -> Iterator[SourceRun]:
    firsts = {path: next(tfevents.events(path), None) for part in parts for path in part.files}
    starts = {path: first.wall_time for path, first in firsts.items() if first}
    if not starts:
        context.note(f"{parts[0].files[0]} holds no TensorBoard event.")
        return
    started, oldest = min((time, path) for path, time in starts.items())
    ordered = (sorted(filter(starts.__contains__, p.files), key=starts.__getitem__) for p in parts)
    parts = [replace(p, files=files) for p, files in zip(parts, ordered, strict=True) if files]
    has_config = parts[0].files[0].with_name(lightning.FILE).is_file()
    if not has_config and not _has_values(parts):
        context.note(f"passed over {oldest.parent}, where nothing was logged.")
        return
    yield SourceRun(
        tool="tensorboard",
        # Not the path, so that a folder is still known after it has been moved or copied.
        identity=f"{readable(oldest.name)} {started!r}",
        name=name,
        records=functools.partial(_records, parts, context),
        modified=oldest.stat().st_mtime,
        started_at=started,
    )


def _values(files: Sequence[Path]) -> Iterator[Any]:
    for path in files:
        for event in tfevents.events(path):
            yield from event.summary.values


def _has_values(parts: Sequence[Part]) -> bool:
    return any(True for part in parts for _ in _values(part.files))


def _records(parts: Sequence[Part], context: ImportContext) -> Iterator[Record]:
    folder = parts[0].files[0].parent
    left_out: set[str] = set()
    keys: set[str] = set()
    for part in parts:
        taken = set(keys) if part.is_result else set()
        for batch, steps in Reading(part.files).with_steps(context):
            named = (part.key.replace("{}", tag, 1) for tag in batch.tags)
            own = [f"hparam/{key}" if key in taken else key for key in named]
            keys.update(own)
            kept = np.flatnonzero(steps != NO_STEP)
            if part.is_result:  # it writes 0, whenever the result was measured
                steps = np.where(steps == 0, NO_STEP, steps)
            yield from _batch_records(batch, own, steps, kept, left_out)
    yield lightning.hyperparameters(folder, context)
    if left_out:
        context.note(
            f"{folder}: left out {phrases.listed(sorted(left_out))}; only scalars, text, "
            "histograms, PNG images and hyperparameters are imported."
        )


def _batch_records(
    tagged: Tagged, keys: list[str], steps: Index, kept: Index, left_out: set[str]
) -> Iterator[Record]:
    """`keys` has one for each form."""
    batch = tagged.batch
    found = [*map(_scalar, batch.forms, tagged.plugins)]
    is_scalar = np.array([number is not None for number in found], bool)[batch.form_of[kept]]
    if len(at := kept[is_scalar]):
        form_of, places = batch.form_of[at], {key: n for n, key in enumerate(dict.fromkeys(keys))}
        own = np.array(found, float)[form_of]
        values = np.where(batch.is_shared[form_of], batch.numbers[at], own)
        rows, columns = np.arange(len(at)), np.array([places[key] for key in keys])[form_of]
        yield MetricValues(list(places), steps[at], batch.times[at], values, rows, columns)
    for position in kept[~is_scalar].tolist():
        form, time = batch.form_of.item(position), batch.times.item(position)
        step = None if steps[position] == NO_STEP else steps.item(position)
        if (read := _read(step, time, batch.forms[form], keys[form], tagged.plugins[form])) is None:
            left_out.add(keys[form])
        yield from read or ()


def _scalar(value: Any, plugin: bytes) -> float | None:
    is_media = value.HasField("image") or value.HasField("histogram")
    may_be = value.HasField("simple_value") or (plugin in (b"scalars", b"") and not is_media)
    return tfevents.number(value) if may_be else None


def _read(
    step: int | None, time: float, value: Any, tag: str, plugin: bytes
) -> list[Record] | None:
    """Of what is no scalar. None for a kind of value that tracker does not keep."""
    if plugin == b"hparams":
        return _hyperparameters(value.metadata.plugin.content)
    media = functools.partial(Media, time=time, step=step, key=tag)
    if plugin == b"text":
        text = b"\n".join(value.tensor.strings).decode(errors="replace")
        return [media(key=tag.removesuffix("/text_summary"), kind="text", text=text)]
    if value.HasField("image") or plugin == b"images":
        # A tensor of images starts with their width and height.
        images = value.tensor.strings[2:] or [value.image.encoded]
        return [media(kind="image", png=png) for png in images if png.startswith(_PNG)] or None
    if value.HasField("histogram") or plugin == b"histograms":
        edges, counts = _histogram(value)
        if counts and len(edges) == len(counts) + 1 and all(map(math.isfinite, edges + counts)):
            return [media(kind="histogram", edges=edges, counts=[*map(round, counts)])]
    return None


def _hyperparameters(content: bytes) -> list[Record] | None:
    if (message := tfevents.parse("HParams", content)) is None:
        return None
    config = {}
    for name, value in message.session.fields.items():
        if value.HasField("number_value"):
            number = value.number_value  # all are doubles here, batch sizes too
            config[name] = int(number) if number.is_integer() and abs(number) < 2**53 else number
        elif (kind := value.WhichOneof("kind")) in ("string_value", "bool_value"):
            config[name] = getattr(value, kind)
    return [config]


def _histogram(value: Any) -> tuple[list[float], list[float]]:
    """Its edges and counts."""
    if not value.HasField("histogram"):
        rows = tfevents.numbers(value.tensor)  # left edge, right edge, count
        return rows[:1] + rows[1::3], rows[2::3]
    old = value.histogram
    # A bucket is given by its right edge, and the outer ones may reach to infinity.
    return [old.min, *(min(max(edge, old.min), old.max) for edge in old.limits)], list(old.counts)
