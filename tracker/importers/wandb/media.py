"""The values of W&B's history that are no numbers, and the files that a run kept."""

import functools
import hashlib
import io
import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracker.api.file_copies import masked_blocks
from tracker.importers.source_run import MediaFile, Record
from tracker.importers.text import as_json, readable
from tracker.runners.probe import limits
from tracker.runners.probe.events import FileEvent, MediaEvent
from tracker.runners.probe.instruments.script import media_files
from tracker.runners.probe.instruments.script.figures import figure_file
from tracker.runners.probe.instruments.script.tables import table_events
from tracker.runners.probe.masking import mask_printed

_KINDS = {"image-file": "image", "audio-file": "audio", "video-file": "video"}
_OVERLAYS = ("masks", "boxes", "all_masks", "all_boxes")
# What the client writes by itself, and TensorBoard's files, whose values are in the history.
_NOT_SAVED = re.compile(
    r"media/.*|(config|conda-environment)\.yaml|output\.log|requirements\.txt|wandb-\w+\.jsonl?"
    r"|.*tfevents.*"
)


class _LeftOut(Exception):
    """Says why."""


class MediaReader:
    """What cannot be read costs only itself: `wandb sync --clean` or a copy may have lost files."""

    def __init__(self) -> None:
        self._left_out: dict[str, set[str]] = defaultdict(set)
        self._table_rows: Counter[str] = Counter()  # so far, of tables that are logged in parts

    def leave_out(self, key: str, reason: str) -> None:
        self._left_out[reason].add(key)

    def take_left_out(self) -> dict[str, set[str]]:
        """The keys, by reason."""
        left_out, self._left_out = self._left_out, defaultdict(set)
        return left_out

    def records(self, key: str, value: Any, step: int, time: float, files: Path) -> list[Record]:
        if isinstance(value, dict) and any(map(value.get, _OVERLAYS)):
            self.leave_out(f"the boxes and masks of {key}", "tracker keeps only the image")
        if items := _items(value):
            each = (
                self.records(f"{key}.{n}", one, step, time, files) for n, one in enumerate(items)
            )
            return [record for own in each for record in own]
        try:
            found = list(self._read(key, value, step, files))
        except _LeftOut as reason:
            self.leave_out(key, str(reason))
            return []
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError):
            self.leave_out(key, "its data is not in a form that tracker reads")
            return []
        for record in found:
            if isinstance(record, MediaEvent):
                record.time = time
        return found

    def saved(self, files: Path, time: float) -> Iterator[Record]:
        """What the script saved, or put in `run.dir`."""
        paths = (Path(parent, name) for parent, _, names in os.walk(files) for name in names)
        found = sorted(path.relative_to(files).as_posix() for path in paths)
        room = limits.SAVED_BYTES
        for count, path in enumerate(one for one in found if not _NOT_SAVED.fullmatch(one)):
            name = mask_printed(readable(path))
            try:
                if count >= limits.SAVED_FILES or room <= 0:
                    raise _LeftOut("the run's saved files are over their limit")
                blocks = masked_blocks(io.BytesIO(given := _content({"path": path}, files)), name)
            except _LeftOut as reason:
                self.leave_out(name, str(reason))
                continue
            yield (file := _file(b"".join(block for block, _ in blocks), media_files.SAVED))
            room -= (size := len(file.content))
            is_masked = file.content != given
            yield FileEvent(time=time, name=name, file=file.name, bytes=size, masked=is_masked)

    def _read(self, key: str, value: Any, step: int, files: Path) -> Iterator[Record]:
        event = functools.partial(MediaEvent, step=step, key=key)
        if not isinstance(value, dict):
            text = (
                value if isinstance(value, str) else json.dumps(as_json(value), ensure_ascii=False)
            )
            yield event(kind="text", text=text.encode(errors="replace").decode())
            return
        match kind := value["_type"]:
            case "histogram":
                edges, counts = _histogram(value)
                yield event(kind="histogram", edges=edges, counts=counts)
            case "table-file" | "incremental-table-file" | "table":
                table = value if kind == "table" else json.loads(_content(value, files))
                yield from self._table(key, step, table, kind == "incremental-table-file")
            case "plotly-file":
                figure = figure_file({**json.loads(_content(value, files))})
                yield (file := _file(figure, media_files.FIGURE))
                yield event(kind="figure", file=file.name)
            case "image-file" | "audio-file" | "video-file":
                content, caption = _content(value, files), value.get("caption")
                yield (file := _file(content, media_files.suffix_of(content)))
                caption = None if caption is None else str(caption)
                yield event(kind=_KINDS[kind], file=file.name, caption=caption)
            case _:
                raise _LeftOut(f"tracker has no {str(kind)[:40].removesuffix('-file')}")

    def _table(self, key: str, step: int, table: Any, incremental: bool) -> Iterator[MediaEvent]:
        columns, rows = [*table["columns"]], table["data"]
        if not all(isinstance(row, list) and len(row) == len(columns) for row in rows):
            raise ValueError
        if len(rows) > limits.TABLE_ROWS:
            raise _LeftOut(f"a table has at most {limits.TABLE_ROWS:,} rows")
        first = self._table_rows[key] if incremental else 0
        self._table_rows[key] = first + len(rows)
        return table_events(key, step, columns, rows, first_row=first, incremental=incremental)


def _items(value: Any) -> list[Any]:
    """Those of a logged list of media, which tracker keeps as `key.0`, `key.1` and so on."""
    match value:
        case {"_type": "images/separated", "filenames": list(names)}:
            captions = value.get("captions")
            captions = captions if isinstance(captions, list) else []
            pairs = zip(names, [*captions, *[None] * len(names)], strict=False)
            return [{"_type": "image-file", "path": path, "caption": text} for path, text in pairs]
        case {"_type": "audio", "audio": list(items)} | {"_type": "videos", "videos": list(items)}:
            return [item for item in items if not _items(item)]
    return []


def _histogram(value: dict[str, Any]) -> tuple[list[float], list[int | float]]:
    counts = value["values"]
    if packed := value.get("packedBins"):
        edges = [packed["min"] + index * packed["size"] for index in range(len(counts) + 1)]
    else:
        edges = value["bins"]
    if len(edges) != len(counts) + 1 or not all(map(math.isfinite, [*edges, *counts])):
        raise ValueError
    return [*map(float, edges)], [count if type(count) is int else float(count) for count in counts]


def _file(content: bytes, suffix: str) -> MediaFile:
    return MediaFile(media_files.name_for(content, suffix), content)


def _content(value: dict[str, Any], files: Path) -> bytes:
    """The file is someone else's, so neither its paths nor its links may lead out of its folder."""
    try:
        path = (files / value["path"]).resolve()
        if not path.is_relative_to(files):
            raise _LeftOut("its file lies outside the run's folder")
        if not path.is_file():
            raise _LeftOut(f"its file is not in {files}")
        if path.stat().st_size > limits.FILE_BYTES:
            raise _LeftOut(f"its file is over {limits.FILE_BYTES >> 20} MiB")
        content = path.read_bytes()
    except (OSError, RuntimeError) as error:  # the latter for links that form a loop
        raise _LeftOut("its file cannot be read") from error
    if value.get("sha256") not in (None, hashlib.sha256(content).hexdigest()):
        raise _LeftOut("its file has changed since it was logged")
    return content
