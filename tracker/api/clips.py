"""Sound and video. A file is kept as it is; an array needs no codec in the job."""

from __future__ import annotations

import io
import math
import wave
from array import array
from typing import Any

from tracker.api import png
from tracker.api.media import FileMedia, as_array, as_bytes, content_of
from tracker.runners.probe.instruments.script.media_files import check_size

_FULL_SCALE = 32767
_MAX_CHANNELS = 8
_DEFAULT_FPS = 4


class Audio(FileMedia):
    """From a path, bytes, or samples: frames, or frames × channels either way round."""

    kind = "audio"

    def __init__(self, data_or_path: Any, sample_rate: Any = None, caption: Any = None) -> None:
        super().__init__(caption)
        with self._converting():
            content = content_of(data_or_path)
            self.content = _wav(data_or_path, sample_rate) if content is None else content


class Video(FileMedia):
    """From a path, bytes, or frames: time × channels × height × width, or a batch of those."""

    kind = "video"

    def __init__(
        self,
        data_or_path: Any,
        caption: Any = None,
        fps: Any = None,
        format: str | None = None,  # the content tells it
        audio: Any = None,
    ) -> None:
        super().__init__(caption)
        self.ignored = () if audio is None else ("audio",)
        with self._converting():
            if (content := content_of(data_or_path)) is None:
                if not (rate := float(fps or _DEFAULT_FPS)) > 0:
                    raise ValueError("`fps` must be above 0")
                content = png.animated(_frames(as_array(data_or_path)), rate)
            self.content = content


def _wav(samples: Any, sample_rate: Any) -> bytes:
    if sample_rate is None:
        raise ValueError("samples need a `sample_rate`")
    try:
        channels, data = _pcm_of_array(as_array(samples))
    except ImportError:  # the job may lack NumPy
        channels, data = _pcm_of_list(samples.tolist() if hasattr(samples, "tolist") else samples)
    if not data:
        raise ValueError("it has no samples")
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((channels, 2, round(float(sample_rate)), 0, "NONE", ""))
        file.writeframes(data)
    return buffer.getvalue()


def _gain(peak: float, is_integer: bool) -> float:
    """Full scale is 1 for floats, and 16 bits for integers. What is louder is scaled to fit."""
    full = _FULL_SCALE + 1 if is_integer else 1
    return 1 if is_integer and peak <= full else _FULL_SCALE / max(full, peak)


def _pcm_of_list(samples: Any) -> tuple[int, bytes]:
    while len(samples) == 1 and isinstance(samples[0], (list, tuple)):
        samples = samples[0]
    channels = 1
    if samples and isinstance(samples[0], (list, tuple)):
        frames = list(zip(*samples)) if len(samples) < len(samples[0]) else samples
        channels, samples = len(frames[0]), [value for frame in frames for value in frame]
    if channels > _MAX_CHANNELS:
        raise ValueError(f"an array of {channels} channels is no sound")
    finite = [value if math.isfinite(value) else 0.0 for value in samples]
    gain = _gain(max(map(abs, finite), default=0), all(type(value) is int for value in finite))
    pcm = array("h", (min(round(value * gain), _FULL_SCALE) for value in finite))
    return channels, pcm.tobytes()


def _pcm_of_array(samples: Any) -> tuple[int, bytes]:
    import numpy as np

    shape, samples = samples.shape, np.atleast_2d(samples.squeeze())
    if len(samples) < samples.shape[1]:  # channels first, as in torchaudio
        samples = samples.T
    if samples.ndim != 2 or samples.shape[1] > _MAX_CHANNELS:
        raise ValueError(f"an array of shape {shape} is no sound")
    check_size(2 * samples.size)
    values = np.nan_to_num(samples.astype(np.float64), posinf=0, neginf=0)
    if samples.dtype == np.uint8:  # as in a WAV of 8 bits
        values = (values - 128) * 256
    values *= _gain(np.abs(values).max(initial=0), samples.dtype.kind in "iu")
    return samples.shape[1], values.round().clip(max=_FULL_SCALE).astype(np.int16).tobytes()


def _frames(video: Any) -> Any:
    """Time × height × width × channels, as bytes. A batch is laid out in a grid."""
    import numpy as np

    batch = video[None] if video.ndim == 4 else video
    if batch.ndim == 5 and batch.shape[2] in png.COLOUR_TYPES:
        batch = batch.transpose(0, 1, 3, 4, 2)
    if batch.ndim != 5 or batch.shape[4] not in png.COLOUR_TYPES or not batch.size:
        raise ValueError(f"its shape is {video.shape}, not time × channels × height × width")
    count, time, height, width, channels = batch.shape
    across = math.ceil(math.sqrt(count))
    grid = np.zeros((time, math.ceil(count / across) * height, across * width, channels), np.uint8)
    for index, clip in enumerate(as_bytes(batch)):
        top, left = index // across * height, index % across * width
        grid[:, top : top + height, left : left + width] = clip
    return grid
