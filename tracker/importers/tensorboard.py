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
from tracker.importers.repeated_steps import Point, steps_by_key
from tracker.importers.source_run import SPLITS, ImportContext, Media, Record, SourceRun
from tracker.importers.text import readable
from tracker.runners.probe.events import MetricsEvent

_PNG = b"\x89PNG\r\n\x1a\n"
_START = 1  # of a session
_SAMPLE = 1000  # values read of a folder to tell what wrote it
_TIMESTAMP = re.compile(r"\d{9,}(\.\d+)?")  # the name that `add_hparams` gives by default
_BFLOAT16 = 14  # the upper half of a float32
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 10: "?"}
_DTYPES |= {19: "<f2", _BFLOAT16: "<u2"}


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
        plugins: dict[str, bytes] = {}  # a writer may name a tag's plugin only the first time
        steps, taken = _steps(part.files, context), set(keys)
        for path in part.files:
            for event in tfevents.events(path, context):
                for value in event.summary.values:
                    tag = value.tag.decode(errors="replace")
                    plugins[tag] = plugin = value.metadata.plugin.name or plugins.get(tag, b"")
                    key = part.key.replace("{}", tag, 1)
                    if part.is_result and key in taken:
                        key = f"hparam/{key}"
                    keys.add(key)
                    # A file that has grown since the steps were read waits for the next import.
                    step = 0 if plugin == b"hparams" else next(steps.get(tag, iter(())), None)
                    if step is None:
                        continue
                    if part.is_result and not step:
                        step = None  # it writes 0, whenever the result was measured
                    if (found := _read(step, event.wall_time, value, key, plugin)) is None:
                        left_out.add(key)
                    yield from found or ()
    yield lightning.hyperparameters(folder, context)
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
        for event in tfevents.events(path):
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
        return [MetricsEvent(time=time, step=step, values={tag: value.simple_value})]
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
    if plugin in (b"scalars", b"") and len(numbers := _numbers(value.tensor)) == 1:
        return [MetricsEvent(time=time, step=step, values={tag: numbers[0]})]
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
        rows = _numbers(value.tensor)  # left edge, right edge, count
        return rows[:1] + rows[1::3], rows[2::3]
    old = value.histogram
    # A bucket is given by its right edge, and the outer ones may reach to infinity.
    return [old.min, *(min(max(edge, old.min), old.max) for edge in old.limits)], list(old.counts)


def _numbers(tensor: Any) -> list[float]:
    content: bytes = tensor.content
    if tensor.halves and not content:  # their bits, each in an int32
        content = np.array(tensor.halves).astype("<u2").tobytes()
    listed = tensor.floats or tensor.doubles or tensor.ints or tensor.longs or tensor.bools
    if content and tensor.dtype in _DTYPES:
        dtype = np.dtype(_DTYPES[tensor.dtype])
        array = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
        if tensor.dtype == _BFLOAT16:
            array = (array.astype("<u4") << 16).view("<f4")
        listed = array.tolist()
    return [float(number) for number in listed]
