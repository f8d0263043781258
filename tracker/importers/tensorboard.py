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
from google.protobuf.json_format import MessageToDict

from tracker.analysis import phrases
from tracker.importers import lightning, tfevents
from tracker.importers.repeated_steps import Point, steps_by_key
from tracker.importers.source_run import (
    SPLITS,
    Config,
    ImportContext,
    Media,
    Record,
    Scalars,
    SourceRun,
)
from tracker.importers.text import readable

PNG = b"\x89PNG\r\n\x1a\n"
_START = 1  # of a session
_SAMPLE = 1000  # values read of a folder to tell what wrote it
_TIMESTAMP = re.compile(r"\d{9,}(\.\d+)?")  # the name that `add_hparams` gives by default
_HALF, _BFLOAT16 = 19, 14
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 10: "?"}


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
        has_own = any(_holds_values(part.files) for part in runs[writer])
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
        if any(child.name.startswith("train") for child in children) and (
            len(children) > 1 or parent in runs
        ):
            parts = [Part(runs.pop(child)[0].files, f"{child.name}/{{}}") for child in children]
            runs.setdefault(parent, []).extend(parts)
    return runs


def _add_scalars_key(relative: Path, files: Sequence[Path]) -> str | None:
    """`add_scalars("loss", {"val": ...})` writes the tag `loss` in `loss_val`, or in `loss/val`."""
    tags = {value.tag for value in itertools.islice(_values(files), _SAMPLE)}
    if len(tags) != 1:
        return None
    tag, name = tags.pop().decode(errors="replace"), relative.as_posix()
    if name.startswith((f"{tag.replace('/', '_')}_", f"{tag}/")):
        return f"{{}}/{name[len(tag) + 1 :]}"
    return None


def _is_trial(files: Sequence[Path]) -> bool:
    """`add_hparams` writes the settings and each result once, and no curve."""
    values = list(itertools.islice(_values(files), _SAMPLE))
    has_settings = any(value.metadata.plugin.name == b"hparams" for value in values)
    return has_settings and len({value.tag for value in values}) == len(values)


def runs(parts: Sequence[Part], name: str, context: ImportContext) -> Iterator[SourceRun]:
    starts = {
        path: first.wall_time
        for part in parts
        for path in part.files
        if (first := next(tfevents.events(path, context.silent()), None))
    }
    if not starts:
        context.note(f"{parts[0].files[0]} holds no TensorBoard event.")
        return
    started, oldest = min((time, path) for path, time in starts.items())
    parts = [
        replace(part, files=sorted(filter(starts.__contains__, part.files), key=starts.__getitem__))
        for part in parts
    ]
    has_config = (parts[0].files or [oldest])[0].with_name(lightning.FILE).is_file()
    if not has_config and not any(_holds_values(part.files) for part in parts):
        context.note(f"passed over {oldest.parent}, where nothing was logged.")
        return
    yield SourceRun(
        tool="tensorboard",
        # Not the path, so that a folder is still known after it has been moved or copied.
        identity=f"{readable(oldest.name)} {started!r}",
        name=name,
        records=functools.partial(_records, [part for part in parts if part.files], context),
        modified=oldest.stat().st_mtime,
        started_at=started,
    )


def _values(files: Sequence[Path]) -> Iterator[Any]:
    for path in files:
        for event in tfevents.events(path, ImportContext()):
            yield from event.summary.values


def _holds_values(files: Sequence[Path]) -> bool:
    return next(_values(files), None) is not None


def _records(parts: Sequence[Part], context: ImportContext) -> Iterator[Record]:
    folder = parts[0].files[0].parent
    left_out: set[str] = set()
    keys: set[str] = set()
    for part in parts:
        plugins: dict[str, bytes] = {}  # a writer may name a tag's plugin only the first time
        steps, taken = _steps(part.files, context), set(keys)
        for path in part.files:
            for event in tfevents.events(path, context):
                for value in event.summary.values:
                    tag = value.tag.decode(errors="replace")
                    if value.metadata.plugin.name:
                        plugins[tag] = value.metadata.plugin.name
                    key = part.key.replace("{}", tag, 1)
                    if part.is_result and key in taken:
                        key = f"hparam/{key}"
                    keys.add(key)
                    plugin = plugins.get(tag, b"")
                    # A file that has grown since the steps were read waits for the next import.
                    step = 0 if plugin == b"hparams" else next(steps.get(tag, iter(())), None)
                    if step is None:
                        continue
                    if part.is_result and not step:
                        step = None  # it writes 0, whenever the result was measured
                    if (found := _read(step, event.wall_time, value, key, plugin)) is None:
                        left_out.add(key)
                    yield from found or ()
    if config := lightning.hyperparameters(folder, context):
        yield Config(config)
    if left_out:
        context.note(
            f"{folder}: left out {phrases.listed(sorted(left_out))}; only scalars, text, "
            "histograms, PNG images and hyperparameters are imported."
        )


def _steps(files: Sequence[Path], context: ImportContext) -> dict[str, Iterator[int | None]]:
    """For each tag, the step of each value; None where a later writer went back before it."""
    points: dict[str, list[Point | None]] = defaultdict(list)
    ends: dict[str, float] = {}  # when each tag was last written
    dropped: list[int] = []
    shared: set[str] = set()

    def rewind(tag: str, step: int) -> None:
        for position, point in enumerate(points[tag]):
            if point and point[0] >= step:
                points[tag][position] = None
                dropped.append(point[0])

    for path in files:
        opened, tags = None, set()
        for event in tfevents.events(path, context.silent()):
            opened = opened or event.wall_time
            if event.session_log.status == _START:  # what `purge_step` writes
                for tag in points:
                    rewind(tag, event.step)
            for value in event.summary.values:
                if value.metadata.plugin.name == b"hparams":
                    continue
                tag = value.tag.decode(errors="replace")
                # A writer that began before the last had ended is another rank, and no resume.
                if tag not in tags and ends.get(tag, math.inf) <= opened:
                    rewind(tag, event.step)
                elif tag not in tags and tag in ends:
                    shared.add(tag)
                tags.add(tag)
                ends[tag] = event.wall_time
                points[tag].append((event.step, hash(value.SerializeToString())))
    folder = files[0].parent
    if dropped:
        context.note(
            f"{folder}: a later event file goes back to step {min(dropped)}. As in TensorBoard, "
            f"it replaces {phrases.count(len(dropped), 'earlier value')}."
        )
    kept = {tag: list(filter(None, own)) for tag, own in points.items()}
    steps = steps_by_key(kept, str(folder), context, shared)
    return {
        tag: iter([next(steps[tag]) if point else None for point in own])
        for tag, own in points.items()
    }


def _read(
    step: int | None, time: float, value: Any, tag: str, plugin: bytes
) -> list[Record] | None:
    """None for a kind of value that tracker does not keep."""
    if value.HasField("simple_value"):
        return [Scalars(step, time, {tag: value.simple_value})]
    if plugin == b"hparams":
        return _hyperparameters(value.metadata.plugin.content)
    if plugin == b"text":
        text = b"\n".join(value.tensor.strings).decode(errors="replace")
        return [Media(step, time, tag.removesuffix("/text_summary"), "text", text)]
    if value.HasField("image") or plugin == b"images":
        # A tensor of images starts with their width and height.
        images = value.tensor.strings[2:] or [value.image.encoded]
        pngs = [image for image in images if image.startswith(PNG)]
        return [Media(step, time, tag, "image", png=png) for png in pngs] or None
    if value.HasField("histogram") or plugin == b"histograms":
        edges, counts = _histogram(value)
        if counts and len(edges) == len(counts) + 1 and all(map(math.isfinite, edges + counts)):
            return [Media(step, time, tag, "histogram", edges=edges, counts=[*map(round, counts)])]
        return None
    if plugin in (b"scalars", b"") and len(numbers := _numbers(value.tensor)) == 1:
        return [Scalars(step, time, {tag: numbers[0]})]
    return None


def _hyperparameters(content: bytes) -> list[Record] | None:
    if (message := tfevents.parse("HParams", content)) is None:
        return None
    config = {}
    for name, value in message.session.fields.items():
        if value.HasField("number_value"):
            number = value.number_value  # all are doubles here, batch sizes too
            config[name] = int(number) if number.is_integer() and abs(number) < 2**53 else number
        elif value.WhichOneof("kind") in ("string_value", "bool_value"):
            config[name] = MessageToDict(value)
    return [Config(config)]


def _histogram(value: Any) -> tuple[list[float], list[float]]:
    """Its edges and counts."""
    if not value.HasField("histogram"):
        rows = _numbers(value.tensor)  # left edge, right edge, count
        return rows[:1] + rows[1::3], rows[2::3]
    old = value.histogram
    # A bucket is given by its right edge, and the outer ones may reach to infinity.
    return [old.min, *(min(max(edge, old.min), old.max) for edge in old.limits)], list(old.counts)


def _numbers(tensor: Any) -> list[float]:
    content: bytes = tensor.content
    if tensor.dtype in (_HALF, _BFLOAT16):
        bits = np.frombuffer(content, "<u2", len(content) // 2) if content else tensor.halves
        wide = np.array(bits, "<i8").astype("<u4")
        array = (
            wide.astype("<u2").view("<f2") if tensor.dtype == _HALF else (wide << 16).view("<f4")
        )
    elif content and tensor.dtype in _DTYPES:
        dtype = np.dtype(_DTYPES[tensor.dtype])
        array = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
    else:
        listed = tensor.floats or tensor.doubles or tensor.ints or tensor.longs or tensor.bools
        return [float(number) for number in listed]
    return [float(number) for number in array.tolist()]
