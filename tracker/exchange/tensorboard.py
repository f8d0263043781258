"""Reads a folder of TensorBoard event files as one run."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict

from tracker import phrases
from tracker.exchange import event_files, lightning
from tracker.exchange.records import Config, Media, Reading, Record, Scalars, SourceRun
from tracker.exchange.text_files import readable

PNG = b"\x89PNG\r\n\x1a\n"
_HALF, _BFLOAT16 = 19, 14
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 10: "?"}


def is_event_file(name: str) -> bool:
    return "tfevents" in name


def runs(files: Sequence[Path], name: str, reading: Reading) -> Iterator[SourceRun]:
    quietly = reading.quietly()
    starts = [
        (first.wall_time, path)
        for path in files
        if (first := next(event_files.events(path, quietly), None))
    ]
    if not starts:
        reading.note(f"{files[0]} holds no TensorBoard event.")
        return
    started, oldest = min(starts)
    yield SourceRun(
        tool="tensorboard",
        # Not the path, so that a folder is still known after it has been moved or copied.
        identity=f"{readable(oldest.name)} {started!r}",
        name=name,
        records=functools.partial(_records, [path for _, path in sorted(starts)], reading),
        modified=oldest.stat().st_mtime,
        started_at=started,
        replaceable=True,
    )


def _records(files: Sequence[Path], reading: Reading) -> Iterator[Record]:
    plugins: dict[str, bytes] = {}  # a writer may name a tag's plugin only the first time
    left_out: set[str] = set()
    for path in files:
        for event in event_files.events(path, reading):
            for value in event.summary.values:
                tag = value.tag.decode(errors="replace")
                if value.metadata.plugin.name:
                    plugins[tag] = value.metadata.plugin.name
                found = _read(event, value, tag, plugins.get(tag, b""))
                if found is None:
                    left_out.add(tag)
                yield from found or ()
    if config := lightning.hyperparameters(files[0].parent, reading):
        yield Config(config)
    if left_out:
        reading.note(
            f"{files[0].parent}: left out {phrases.listed(sorted(left_out))}; only scalars, text, "
            "histograms, PNG images and hyperparameters are imported."
        )


def _read(event: Any, value: Any, tag: str, plugin: bytes) -> list[Record] | None:
    """None for a kind of value that tracker does not keep."""
    step, time = event.step, event.wall_time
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
