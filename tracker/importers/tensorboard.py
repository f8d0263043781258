"""Reads TensorBoard's event files as a run."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict

from tracker.analysis import phrases
from tracker.importers import event_files, lightning
from tracker.importers.records import Config, Media, Options, Reading, Record, Scalars, SourceRun
from tracker.importers.text_files import readable
from tracker.importers.timeline import Point, steps_by_key

PNG = b"\x89PNG\r\n\x1a\n"
_START = 1  # of a session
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


def runs(parts: Sequence[Part], name: str, reading: Reading) -> Iterator[SourceRun]:
    quietly = reading.quietly()
    starts = {
        path: first.wall_time
        for part in parts
        for path in part.files
        if (first := next(event_files.events(path, quietly), None))
    }
    if not starts:
        reading.note(f"{parts[0].files[0]} holds no TensorBoard event.")
        return
    started, oldest = min((time, path) for path, time in starts.items())
    parts = [
        replace(part, files=sorted(filter(starts.__contains__, part.files), key=starts.__getitem__))
        for part in parts
    ]
    has_config = (parts[0].files or [oldest])[0].with_name(lightning.FILE).is_file()
    if not has_config and not any(holds_values(part.files) for part in parts):
        reading.note(f"passed over {oldest.parent}, where nothing was logged.")
        return
    yield SourceRun(
        tool="tensorboard",
        # Not the path, so that a folder is still known after it has been moved or copied.
        identity=f"{readable(oldest.name)} {started!r}",
        name=name,
        records=functools.partial(_records, [part for part in parts if part.files], reading),
        modified=oldest.stat().st_mtime,
        started_at=started,
    )


def values(files: Sequence[Path]) -> Iterator[Any]:
    for path in files:
        for event in event_files.events(path, Reading(Options(), lambda _: None, lambda _: None)):
            yield from event.summary.values


def holds_values(files: Sequence[Path]) -> bool:
    return next(values(files), None) is not None


def _records(parts: Sequence[Part], reading: Reading) -> Iterator[Record]:
    folder = parts[0].files[0].parent
    left_out: set[str] = set()
    keys: set[str] = set()
    for part in parts:
        plugins: dict[str, bytes] = {}  # a writer may name a tag's plugin only the first time
        steps, taken = _steps(part.files, reading), set(keys)
        for path in part.files:
            for event in event_files.events(path, reading):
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
    if config := lightning.hyperparameters(folder, reading):
        yield Config(config)
    if left_out:
        reading.note(
            f"{folder}: left out {phrases.listed(sorted(left_out))}; only scalars, text, "
            "histograms, PNG images and hyperparameters are imported."
        )


def _steps(files: Sequence[Path], reading: Reading) -> dict[str, Iterator[int | None]]:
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
        for event in event_files.events(path, reading.quietly()):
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
        reading.note(
            f"{folder}: a later event file goes back to step {min(dropped)}. As in TensorBoard, "
            f"it replaces {phrases.count(len(dropped), 'earlier value')}."
        )
    standing = {tag: list(filter(None, own)) for tag, own in points.items()}
    steps = steps_by_key(standing, str(folder), reading, shared)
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
        return [Media(step, time, tag.removesuffix("/text_summary"), "text", {"text": text})]
    if value.HasField("image") or plugin == b"images":
        # A tensor of images starts with their width and height.
        images = value.tensor.strings[2:] or [value.image.encoded]
        pngs = [image for image in images if image.startswith(PNG)]
        return [Media(step, time, tag, "image", png=png) for png in pngs] or None
    if value.HasField("histogram") or plugin == b"histograms":
        fields = _histogram(value)
        return [Media(step, time, tag, "histogram", fields)] if fields else None
    if plugin in (b"scalars", b"") and len(numbers := _numbers(value.tensor)) == 1:
        return [Scalars(step, time, {tag: numbers[0]})]
    return None


def _hyperparameters(content: bytes) -> list[Record] | None:
    if (message := event_files.parse("HParams", content)) is None:
        return None
    config = {}
    for name, value in message.session.fields.items():
        if value.HasField("number_value"):
            number = value.number_value  # all are doubles here, batch sizes too
            config[name] = int(number) if number.is_integer() and abs(number) < 2**53 else number
        elif value.WhichOneof("kind") in ("string_value", "bool_value"):
            config[name] = MessageToDict(value)
    return [Config(config)]


def _histogram(value: Any) -> dict[str, list[float]] | None:
    if value.HasField("histogram"):
        old = value.histogram
        # A bucket is given by its right edge, and the outer ones may reach to infinity.
        counts = list(old.counts)
        edges = [old.min, *(min(max(limit, old.min), old.max) for limit in old.limits)]
    else:
        rows = _numbers(value.tensor)  # left edge, right edge, count
        counts, edges = rows[2::3], rows[:1] + rows[1::3]
    if not counts or len(edges) != len(counts) + 1 or not all(map(math.isfinite, edges + counts)):
        return None
    return {"edges": edges, "counts": [round(count) for count in counts]}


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
