"""Histograms, images and text. A value that cannot be converted is reported when it is logged."""

import contextlib
import hashlib
import io
import os
import secrets
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracker.runners.probe.device import tensors
from tracker.runners.probe.events import MediaEvent
from tracker.runners.probe.instruments.script.values import is_tensor
from tracker.runners.probe.masking import mask_printed

MAX_BINS = 512
MAX_TEXT = 100_000  # characters
_PNG = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by channels: PNG's numbers for grey, RGB and RGBA


class Media:
    """Converts its source at once, since the job goes on to change it."""

    problem: str | None = None

    @contextlib.contextmanager
    def _converting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the job's own object, which may raise anything
            self.problem = str(error) or type(error).__name__

    def event(self, key: str, step: int, run_folder: Path) -> MediaEvent:
        raise NotImplementedError


class Text(Media):
    def __init__(self, text: Any) -> None:
        with self._converting():
            if len(text := str(text)) > MAX_TEXT:
                text = mask_printed(text[: 2 * MAX_TEXT])[:MAX_TEXT]
            self.text: str = text.encode(errors="replace").decode()

    def event(self, key: str, step: int, run_folder: Path) -> MediaEvent:
        return MediaEvent(step=step, key=key, kind="text", text=self.text)


class Histogram(Media):
    """Of the finite values in a sequence, array or tensor; or the result of `numpy.histogram`."""

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        import numpy as np

        with self._converting():
            if np_histogram is None:
                values = _array(sequence).astype(np.float64).ravel()
                if not (values := values[np.isfinite(values)]).size:
                    raise ValueError("it has no finite value")
                np_histogram = np.histogram(values, min(num_bins, MAX_BINS))
            # Times 1, since a log holds no booleans here.
            self.histogram, self.bins = ((1 * _array(a)).ravel().tolist() for a in np_histogram)
            if len(self.bins) != len(self.histogram) + 1:
                raise ValueError("a histogram needs one edge more than it has counts")

    def event(self, key: str, step: int, run_folder: Path) -> MediaEvent:
        return MediaEvent(
            step=step, key=key, kind="histogram", edges=self.bins, counts=self.histogram
        )


class Image(Media):
    """From an array or tensor, a PIL image, a matplotlib figure or the path of an image file."""

    def __init__(
        self,
        data_or_path: Any,
        mode: str | None = None,
        caption: Any = None,
        *more: Any,
        **ignored: Any,
    ) -> None:
        self.caption = None if caption is None else str(caption)
        ignored.update(zip(("grouping", "classes", "boxes", "masks"), more, strict=False))
        self.ignored = [name for name in ("boxes", "masks") if ignored.get(name)]
        with self._converting():
            self.png = _png(data_or_path)

    def event(self, key: str, step: int, run_folder: Path) -> MediaEvent:
        # Named for its content: a key never becomes a path, and equal images share one file.
        name = f"media/{hashlib.sha256(self.png).hexdigest()[:24]}.png"
        draft = run_folder / "media" / f".{secrets.token_hex(8)}"
        draft.parent.mkdir(exist_ok=True)
        draft.write_bytes(self.png)
        draft.replace(run_folder / name)
        return MediaEvent(step=step, key=key, kind="image", file=name, caption=self.caption)


def as_media(value: Any) -> Media | None:
    """What a logged value that is no number stands for."""
    if isinstance(value, Media):
        return value
    if isinstance(value, str):
        return Text(value)
    if hasattr(value, "savefig") or hasattr(value, "getbands"):
        return Image(value)
    if isinstance(value, list | tuple) or hasattr(value, "__array__"):
        return Histogram(value)
    return None


def _array(source: Any) -> Any:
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
        return source.png
    buffer = io.BytesIO()
    if isinstance(source, str | os.PathLike):
        content = Path(source).read_bytes()
        if content.startswith(_PNG):
            return content
        import PIL.Image

        source = PIL.Image.open(io.BytesIO(content))
    if hasattr(source, "savefig"):
        source.savefig(buffer, format="png")
    elif hasattr(source, "getbands"):
        kept = source.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (source if kept else source.convert("RGB")).save(buffer, format="PNG")
    else:
        return _encode(_pixels(_array(source), channels_first=is_tensor(source)))
    return buffer.getvalue()


def _pixels(array: Any, channels_first: bool) -> Any:
    """Height × width × channels, as bytes."""
    import numpy as np

    if array.ndim == 4:  # a batch, side by side
        return np.concatenate([_pixels(image, channels_first) for image in array], axis=1)
    if array.ndim == 2:
        array = array[:, :, None]
    elif array.ndim == 3:
        fits_first, fits_last = (array.shape[axis] in _COLOUR_TYPES for axis in (0, 2))
        if fits_first and (channels_first or not fits_last):
            array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in _COLOUR_TYPES or not array.size:
        raise ValueError(f"an array of shape {array.shape} is no image")
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    low, high = values.min(), values.max()
    if low < 0 or high > 255:
        values = 255 * (values - low) / ((high - low) or 1)
    elif high <= 1:
        values = 255 * values
    return values.round().astype(np.uint8)


def _encode(pixels: Any) -> bytes:
    """Pillow's encoder takes 2 to 5 times as long, and this runs in the training loop."""
    height, width, channels = pixels.shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND": b"",
    }
    return _PNG + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
