"""Histograms, images and text. A value that cannot be converted is reported when it is logged."""

from __future__ import annotations

import bisect
import contextlib
import io
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tracker.api import png
from tracker.runners.probe.device import tensors
from tracker.runners.probe.events import MediaEvent
from tracker.runners.probe.instruments.script import media_files
from tracker.runners.probe.instruments.script.tables import media_cell
from tracker.runners.probe.instruments.script.values import is_tensor
from tracker.runners.probe.masking import mask_printed

MAX_BINS = 512
MAX_TEXT = 100_000  # characters


class Media:
    """Converts its source at once, since the job goes on to change it."""

    problem: str | None = None
    ignored: Sequence[str] = ()  # the arguments that were given and have no effect

    @contextlib.contextmanager
    def _converting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the job's own object, which may raise anything
            self.problem = str(error) or type(error).__name__

    def events(self, key: str, step: int, run_folder: Path) -> Iterator[MediaEvent]:
        raise NotImplementedError

    def cell(self, run_folder: Path) -> Any:
        """As a table holds it."""
        raise ValueError("a table cannot hold one")


class FileMedia(Media):
    """What is kept as a file beside the logs."""

    kind: str
    content: bytes
    caption: str | None

    def __init__(self, caption: Any = None) -> None:
        self.caption = None if caption is None else str(caption)

    def _store(self, run_folder: Path) -> str:
        return media_files.store(run_folder, self.content, media_files.suffix_of(self.content))

    def events(self, key: str, step: int, run_folder: Path) -> Iterator[MediaEvent]:
        file = self._store(run_folder)
        yield MediaEvent(step=step, key=key, kind=self.kind, file=file, caption=self.caption)

    def cell(self, run_folder: Path) -> Any:
        return media_cell(self.kind, self._store(run_folder), self.caption)


class Text(Media):
    def __init__(self, text: Any) -> None:
        with self._converting():
            if len(text := str(text)) > MAX_TEXT:
                text = mask_printed(text[: 2 * MAX_TEXT])[:MAX_TEXT]
            self.text: str = text.encode(errors="replace").decode()

    def events(self, key: str, step: int, run_folder: Path) -> Iterator[MediaEvent]:
        yield MediaEvent(step=step, key=key, kind="text", text=self.text)

    def cell(self, run_folder: Path) -> Any:
        return self.text


class Html(Text):
    """Kept and shown as its source, since a page of the dashboard runs nothing that was logged."""

    def __init__(self, data: Any, inject: bool = True, data_is_not_path: bool = False) -> None:
        with self._converting():
            is_path = not data_is_not_path and str(data).endswith(".html") and os.path.isfile(data)
            if is_path or hasattr(data, "read"):
                data = content_of(data)
            super().__init__(data.decode(errors="replace") if isinstance(data, bytes) else data)


class Histogram(Media):
    """Of the finite values in a sequence, array or tensor; or the result of `numpy.histogram`."""

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        with self._converting():
            if np_histogram is None:
                np_histogram = _counted(sequence, min(num_bins, MAX_BINS))
            self.histogram, self.bins = map(_numbers, np_histogram)
            if len(self.bins) != len(self.histogram) + 1:
                raise ValueError("a histogram needs one edge more than it has counts")

    def events(self, key: str, step: int, run_folder: Path) -> Iterator[MediaEvent]:
        edges, counts = self.bins, self.histogram
        yield MediaEvent(step=step, key=key, kind="histogram", edges=edges, counts=counts)

    def cell(self, run_folder: Path) -> Any:
        return {"edges": self.bins, "counts": self.histogram}


class Image(FileMedia):
    """From an array or tensor, a PIL image, a matplotlib figure or the path of an image file."""

    kind = "image"

    def __init__(
        self,
        data_or_path: Any,
        mode: str | None = None,
        caption: Any = None,
        *more: Any,
        **ignored: Any,
    ) -> None:
        super().__init__(caption)
        ignored.update(zip(("grouping", "classes", "boxes", "masks"), more))
        self.ignored = [name for name in ("boxes", "masks") if ignored.get(name)]
        with self._converting():
            self.content = _png(data_or_path)


def is_picture(value: Any) -> bool:
    """A PIL image, or matplotlib's figure or `pyplot` itself."""
    return hasattr(value, "savefig") or hasattr(value, "getbands")


def content_of(source: Any) -> Any:
    """Of a path, an open file or bytes. None for anything else."""
    if isinstance(source, (str, os.PathLike)):
        return media_files.read(source)
    if hasattr(source, "getvalue"):  # its position is at the end, where it was just written
        return source.getvalue()
    if hasattr(source, "read"):
        if source.seekable():
            source.seek(0)
        return source.read()
    return bytes(source) if isinstance(source, (bytes, bytearray)) else None


def _counted(sequence: Any, bins: int) -> Any:
    """The counts and the edges of a histogram."""
    try:
        import numpy as np
    except ImportError:
        finite = [value for value in _numbers(sequence) if math.isfinite(value)]
        if finite:
            return _counted_by_hand(finite, bins)
    else:
        values = as_array(sequence).astype(np.float64).ravel()
        if (values := values[np.isfinite(values)]).size:
            return np.histogram(values, bins)
    raise ValueError("it has no finite value")


def _counted_by_hand(values: list[float], bins: int) -> Any:
    low, high = min(values), max(values)
    if low == high:
        low, high = low - 0.5, high + 0.5
    edges = [low + (high - low) * index / bins for index in range(bins)]
    found = Counter(bisect.bisect(edges, value) - 1 for value in values)
    return [found[index] for index in range(bins)], [*edges, high]


def _numbers(source: Any) -> list[Any]:
    """All that a list, an array or a tensor holds, at any depth."""
    source = source.tolist() if hasattr(source, "tolist") else source
    if isinstance(source, (list, tuple, range)):
        return [value for item in source for value in _numbers(item)]
    if not isinstance(source, (int, float)):
        raise ValueError("it does not hold real numbers")
    return [1 * source]  # a log holds no booleans here


def as_array(source: Any) -> Any:
    import numpy as np

    if is_tensor(source):
        own = tensors.local(source)
        if own is None:
            raise ValueError("the tensor holds no values that can be read")
        source = (own.float() if own.is_floating_point() and own.element_size() < 4 else own).cpu()
        source = source.numpy()
    array = np.asarray(source)
    if array.dtype.kind not in "biuf":
        raise ValueError("it does not hold real numbers")
    return array


def _png(source: Any) -> bytes:
    if isinstance(source, Image):
        return source.content
    buffer = io.BytesIO()
    if isinstance(source, (str, os.PathLike)):
        content = media_files.read(source)
        if content.startswith(png.SIGNATURE):
            return content
        import PIL.Image

        source = PIL.Image.open(io.BytesIO(content))
    if hasattr(source, "savefig"):
        source.savefig(buffer, format="png")
    elif hasattr(source, "getbands"):
        kept = source.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (source if kept else source.convert("RGB")).save(buffer, format="PNG")
    else:
        return png.still(_pixels(as_array(source), channels_first=is_tensor(source)))
    return buffer.getvalue()


def _pixels(array: Any, channels_first: bool) -> Any:
    """Height × width × channels, as bytes."""
    import numpy as np

    if array.ndim == 4:  # a batch, side by side
        return np.concatenate([_pixels(image, channels_first) for image in array], axis=1)
    if array.ndim == 2:
        array = array[:, :, None]
    elif array.ndim == 3:
        fits_first, fits_last = (array.shape[axis] in png.COLOUR_TYPES for axis in (0, 2))
        if fits_first and (channels_first or not fits_last):
            array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in png.COLOUR_TYPES or not array.size:
        raise ValueError(f"an array of shape {array.shape} is no image")
    return as_bytes(array)


def as_bytes(array: Any) -> Any:
    """Colour values from 0 to 1, or from 0 to 255; any other range is stretched to fit."""
    import numpy as np

    if array.dtype == np.uint8:
        return array
    values = array.astype(np.result_type(array, np.float32))  # the one copy: a video can be large
    values[~np.isfinite(values)] = 0
    low, high = float(values.min()), float(values.max())
    if low < 0 or high > 255:
        values -= low
        values *= 255 / ((high - low) or 1)
    elif high <= 1:
        values *= 255
    return values.round(out=values).astype(np.uint8)
