import io
import sys
import tracemalloc
import wave

import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
import torch

from tracker import Audio, Html, Video

STEREO = np.array([[0, 0.5], [1, -1], [0.25, np.nan]])
AS_PCM = [[0, 16384], [32767, -32767], [8192, 0]]
FRAMES = np.random.default_rng(0).integers(0, 256, (3, 3, 5, 7), np.uint8)


@pytest.mark.parametrize(
    ("source", "samples"),
    [
        (STEREO, AS_PCM),
        (torch.tensor(STEREO.T)[None], AS_PCM),
        (4 * STEREO, AS_PCM),
        ([0, 0.5, -1.0], [[0], [16384], [-32767]]),
        (np.array([-32768, 7, 32767], np.int16), [[-32768], [7], [32767]]),
    ],
)
def test_samples_become_a_wav_with_or_without_numpy(source, samples, monkeypatch):
    content = Audio(source, sample_rate=8000).content
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "numpy", None)
        assert Audio(source, sample_rate=8000).content == content
    with wave.open(io.BytesIO(content)) as file:
        found = np.frombuffer(file.readframes(99), "<i2").reshape(-1, file.getnchannels())
        assert (file.getframerate(), found.tolist()) == (8000, samples)


def frames_of(video):
    image = PIL.Image.open(io.BytesIO(video.content))
    return [(np.array(one), one.info["duration"]) for one in PIL.ImageSequence.Iterator(image)]


@pytest.mark.parametrize(
    "source", [FRAMES, FRAMES.transpose(0, 2, 3, 1), torch.tensor(FRAMES) / 255]
)
def test_frames_become_an_animation(source):
    pixels, durations = zip(*frames_of(Video(source, fps=12.5)), strict=True)
    assert np.array_equal(pixels, FRAMES.transpose(0, 2, 3, 1))
    assert durations == (80, 80, 80)


def test_a_video_of_floats_is_converted_in_little_more_than_its_own_room():
    frames = np.zeros((50, 3, 32, 32), np.float32)
    tracemalloc.start()
    try:
        assert Video(frames).problem is None
        assert tracemalloc.get_traced_memory()[1] < 2 * frames.nbytes
    finally:
        tracemalloc.stop()


def test_a_batch_of_videos_is_a_grid():
    batch = np.array([10, 20, 30], np.uint8).reshape(3, 1, 1, 1, 1)
    assert frames_of(Video(batch))[0][0].tolist() == [[10, 20], [30, 0]]


def test_a_file_is_kept_as_it_is_and_named_for_its_format(tmp_path):
    content = b"\0\0\0\x18ftypmp42 and so on"
    (tmp_path / "clip.py").write_bytes(content)
    for source in (tmp_path / "clip.py", content, io.BytesIO(content)):
        (event,) = Video(source, caption=1).events("k", 0, tmp_path)
        assert (event.kind, event.caption, event.file[-4:]) == ("video", "1", ".mp4")
        assert (tmp_path / event.file).read_bytes() == content
    with pytest.raises(ValueError, match="its format is none of"):
        list(Video(b"<script>").events("k", 0, tmp_path))


def test_what_cannot_be_converted_says_why(tmp_path):
    assert "sample_rate" in Audio([0.0]).problem
    assert "no sound" in Audio(np.zeros((20, 20)), 8000).problem
    assert "no samples" in Audio([], 8000).problem
    assert "shape is (4, 4)" in Video(np.zeros((4, 4))).problem
    assert "not a file" in Video(tmp_path).problem


def test_html_is_its_source(tmp_path):
    (tmp_path / "a.html").write_text("<b>é</b>")
    sources = ("<b>é</b>", tmp_path / "a.html", io.StringIO("<b>é</b>"))
    assert [Html(source).text for source in sources] == ["<b>é</b>"] * 3
