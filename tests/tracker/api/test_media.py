import io

import numpy as np
import PIL.Image
import pytest
import torch

from tests.support.scripts import Logged
from tracker import Histogram, Image
from tracker.runners.probe.events import MediaEvent

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


def decoded(image):
    return np.asarray(PIL.Image.open(io.BytesIO(image.content)))


@pytest.mark.parametrize(
    "source",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS.astype(int),
        PIXELS.transpose(2, 0, 1),
        (torch.tensor(PIXELS).permute(2, 0, 1) / 255).requires_grad_(),
        PIL.Image.fromarray(PIXELS),
    ],
)
def test_an_image_keeps_its_pixels(source):
    assert np.array_equal(decoded(Image(source)), PIXELS)


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_an_image_file_becomes_a_png(tmp_path, suffix):
    PIL.Image.fromarray(PIXELS).save(tmp_path / f"image{suffix}")
    assert np.array_equal(decoded(Image(tmp_path / f"image{suffix}")), PIXELS)


def test_a_normalised_batch_is_stretched_and_laid_side_by_side():
    batch = torch.tensor([[-1.0, 1.0]], dtype=torch.bfloat16).expand(2, 1, 1, 2)
    assert decoded(Image(batch)).tolist() == [[0, 255, 0, 255]]


def test_a_histogram_counts_the_finite_values():
    counted = Histogram(torch.tensor([0, 1, 1, 2, float("nan"), float("inf")]), num_bins=2)
    assert (counted.bins, counted.histogram) == ([0, 1, 2], [1, 3])
    assert Histogram(np_histogram=np.histogram([0, 1, 1, 2], 2)).histogram == [1, 3]


def test_scalars_and_media_reach_the_log(scripts, record):
    script = scripts.write("""
        import numpy, torch, tracker
        tracker.init()
        weight = torch.nn.Parameter(torch.tensor([0.5], dtype=torch.bfloat16))
        tracker.log({
            "weight": weight, "count": numpy.int64(3), "spread": torch.arange(4.0), "said": "<b>",
            "../image": tracker.Image(numpy.eye(2), caption="eye"),
            "samples": [tracker.Image(numpy.eye(2))],
            "flat": tracker.Image(numpy.ones(3)), "absent": tracker.Image("absent.png"),
            "empty": [], "meta": torch.ones((), device="meta"),
        }, step=torch.tensor(4))
    """)
    recorded = record(script)
    run = Logged(recorded.folder)
    media = {event.key: event for event in run.events(MediaEvent)}
    assert run.metrics == [(4, {"weight": 0.5, "count": 3})]
    assert media.keys() == {"spread", "said", "../image", "samples.0"}
    assert sum(media["spread"].counts) == 4
    assert media["said"].text == run.description.summary["said"] == "<b>"
    assert media["../image"].caption == "eye"
    with PIL.Image.open(run.folder.path / media["../image"].file) as image:
        assert np.array_equal(image, 255 * np.eye(2))
    for key in ("flat", "absent", "empty", "meta"):
        assert f"'{key}' cannot be logged" in recorded.outputs[0]
