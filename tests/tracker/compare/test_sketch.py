"""Sketches of shards add up to the whole tensor's, and estimate distances."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tracker.analysis.steps import Parameter
from tracker.compare.alignment import align
from tracker.compare.parameters import FullParam
from tracker.compare.shards import Shard
from tracker.compare.sketch import Sketch, distance, joined, relative_distance, stored_records
from tracker.runners.probe.sketches.definition import matrix_shape
from tracker.runners.probe.sketches.kernel import sketch
from tracker.runners.probe.sketches.ranges import Range, sketch_ranges

seeds = st.integers(0, 2**31)


def sketch_of(tensor):
    _, (record,) = stored_records(sketch({0: tensor}))
    return Sketch.from_records(matrix_shape(tensor.shape), record, np.array(True))


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parameter(*tensors):
    """One step, with the same values for weights and gradients."""
    shards = []
    for rank, tensor in enumerate(tensors):
        own = sketch_of(tensor)[None][None][[0, 0]]
        shards.append(Shard(Parameter("model", "weight", tensor.shape, "float32"), (rank,), own))
    return FullParam(tuple(shards))


@st.composite
def cuts(draw, longest):
    length = draw(st.integers(1, longest))
    return [0, *sorted(draw(st.lists(st.integers(0, length), max_size=3))), length]


@given(cuts(300), cuts(5000), seeds, st.sampled_from([torch.float32, torch.bfloat16]))
@settings(max_examples=60)
def test_the_sketches_of_any_grid_of_shards_add_up_to_the_whole(rows, columns, seed, dtype):
    whole = noise(seed, rows[-1], columns[-1]).to(dtype)
    parts = [
        sketch_of(whole[top:bottom, left:right]).placed(whole.shape, top, left)
        for top, bottom in pairwise(rows)
        for left, right in pairwise(columns)
    ]
    assert joined(parts).depends_on_order
    assert relative_distance(joined(parts), sketch_of(whole)) < 2e-6


@given(st.lists(st.integers(1, 70), max_size=2) | st.just([5, 3, 2, 3]), st.data(), seeds)
@settings(max_examples=60)
def test_flat_ranges_are_sketched_as_the_whole_with_zeros_elsewhere(shape, data, seed):
    whole, kept = noise(seed, *shape), torch.zeros(shape)
    ends = data.draw(st.lists(st.integers(0, whole.numel()), min_size=2, max_size=4, unique=True))
    ranges = []
    for start, stop in list(pairwise(sorted(ends)))[::2]:
        kept.view(-1)[start:stop] = values = whole.view(-1)[start:stop]
        ranges.append(Range(7, shape, start, 4 * values))
    (position,), (record,) = stored_records(sketch_ranges(ranges, divisor=4))
    _, (expected,) = stored_records(sketch({0: kept}))
    assert position == 7
    assert record == pytest.approx(expected, abs=1e-5 * float(expected[0]))


@given(st.lists(st.integers(4, 9), min_size=1, max_size=4), st.data(), seeds)
@settings(max_examples=100)
def test_undeclared_shards_are_put_together_and_a_changed_value_is_seen(shape, data, seed):
    whole = noise(seed, *shape)
    axis = data.draw(st.sampled_from([0, min(1, len(shape) - 1)]))
    shards = list(whole.clone().tensor_split(data.draw(st.integers(1, 4)), axis))
    shards = data.draw(st.permutations(shards))
    held = data.draw(st.sampled_from([shards * 2, [s for shard in shards for s in (shard, shard)]]))
    assert align(parameter(whole), parameter(*held)).starts_equal
    shards[0][(0,) * len(shape)] += 0.1
    assert not align(parameter(whole), parameter(*held)).starts_equal


@pytest.mark.parametrize("shape", [(5,), (700,), (40, 30), (8, 3, 3, 3)])
@pytest.mark.parametrize("kind", ["noise", "rank one", "one value", "shift"])
def test_estimated_distances_are_within_the_stated_bounds(shape, kind):
    rows, columns = matrix_shape(shape)
    ratios = []
    for seed in range(0, 600, 3):
        error = {
            "noise": noise(seed + 1, rows, columns),
            "rank one": noise(seed + 1, rows, 1) * noise(seed + 2, 1, columns),
            "one value": torch.arange(rows * columns) == seed % (rows * columns),
            "shift": torch.ones(rows, columns),
        }[kind].view(shape) * 0.1
        weights = noise(seed, *shape)
        ratios.append(
            distance(sketch_of(weights), sketch_of(weights + error)) / error.norm().item()
        )
    assert np.mean([1 / 3 < ratio < 3 for ratio in ratios]) >= 0.99
    assert 0.7 < np.median(ratios) < 1.3
