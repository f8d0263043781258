"""The values of W&B's history that are no numbers, and the files that they name."""

import functools
import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracker.importers.source_run import MediaFile, Record
from tracker.importers.text import as_json
from tracker.runners.probe import limits
from tracker.runners.probe.events import MediaEvent
from tracker.runners.probe.instruments.script import media_files
from tracker.runners.probe.instruments.script.figures import figure_file
from tracker.runners.probe.instruments.script.tables import table_events

_KINDS = {"image-file": "image", "audio-file": "audio", "video-file": "video"}


class _LeftOut(Exception):
    """Says why."""


class MediaReader:
    """What cannot be read costs only itself: `wandb sync --clean` or a copy may have lost files."""

    def __init__(self) -> None:
        self._left_out: dict[str, set[str]] = defaultdict(set)
        self._table_rows: Counter[str] = Counter()  # so far, of tables that are logged in parts

    def take_left_out(self) -> dict[str, set[str]]:
        """The keys, by reason."""
        left_out, self._left_out = self._left_out, defaultdict(set)
        return left_out

    def records(self, key: str, value: Any, step: int, time: float, files: Path) -> list[Record]:
        if items := _items(value):
            each = (
                self.records(f"{key}.{n}", one, step, time, files) for n, one in enumerate(items)
            )
            return [record for own in each for record in own]
        try:
            found = list(self._read(key, value, step, files))
        except _LeftOut as reason:
            self._left_out[str(reason)].add(key)
            return []
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError):
            self._left_out["its data is not in a form that tracker reads"].add(key)
            return []
        for record in found:
            if isinstance(record, MediaEvent):
                record.time = time
        return found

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
