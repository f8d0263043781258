import math

import pytest

from tests.support.waiting import Scene


def final_loss(steps):
    scene = Scene(1, steps=0)
    for fields in steps:
        scene.step(**fields if isinstance(fields, dict) else {"loss": fields})
    return scene.analysis.assess(scene.now).final_loss


def epoch(losses, sizes):
    batches = enumerate(zip(losses, sizes, strict=True), 1)
    return [{"loss": loss, "batch_number": n, "batch_size": size} for n, (loss, size) in batches]


def test_it_is_the_last_epochs_mean_over_samples():
    steps = epoch([9, 8, 7], [4, 4, 1]) + epoch([1, 2, 0.01], [4, 4, 1])
    assert final_loss(steps) == pytest.approx(12.01 / 9)


def test_a_short_last_batch_of_the_only_epoch_counts_for_its_size():
    assert final_loss(epoch([3, 2, 0], [9, 9, 1])) == pytest.approx(1.8)


def test_a_long_epoch_counts_only_with_its_end():
    steps = epoch([5] * 300, [8] * 300) + epoch([4] * 200 + [1, 2] * 50, [8] * 300)
    assert final_loss(steps) == pytest.approx(1.5)


def test_without_epochs_a_long_noisy_run_gives_the_mean_of_its_last_tenth():
    assert final_loss([9.0] * 180 + [1.0, 2.0] * 10) == pytest.approx(1.5)


def test_a_short_run_gives_its_last_loss_unless_that_is_an_outlier():
    before = [9.0] * 46 + [0.5, 0.4, 0.5, 0.6]
    assert final_loss([*before, 0.45]) == 0.45
    assert final_loss([*before, 0.005]) == pytest.approx(2.005 / 5)


def test_a_loss_without_noise_is_not_averaged():
    assert final_loss([0.9**step for step in range(300)]) == 0.9**299


def test_a_last_nan_shows_and_an_earlier_overflow_does_not():
    assert math.isnan(final_loss([1.0, 2.0] * 100 + [math.nan]))
    assert final_loss([1.0, 2.0] * 100 + [math.inf, 1.0]) == pytest.approx(1.5, abs=0.05)


def test_a_second_stage_is_not_averaged_with_the_first():
    stage = [{"loss": loss, "optimizers": [1]} for loss in (0.2, 0.1)]
    assert final_loss(epoch([9, 8, 7], [4] * 3) * 3 + stage) == 0.1


@pytest.mark.parametrize(("samples", "spikes"), [(32, 1), (1, 0)])
def test_the_noise_of_a_short_batch_is_no_spike(samples, spikes):
    scene = Scene(1, steps=0)
    for fields in epoch([0.3, 0.5] * 15 + [2.0], [32] * 30 + [samples]):
        scene.step(**fields)
    assert len(scene.found("loss_spike")) == spikes
