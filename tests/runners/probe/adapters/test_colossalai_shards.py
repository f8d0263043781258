"""Where the adapters take ColossalAI's shards to lie. The framework itself is in heavy tests."""

from types import SimpleNamespace

import pytest
import torch

from tracker.runners.probe.adapters.colossalai_gemini import _span, _values
from tracker.runners.probe.adapters.colossalai_legacy import _declare_shard
from tracker.runners.probe.backends.torch_tensors import TorchBackend
from tracker.runners.probe.models.placement import Placements


@pytest.mark.parametrize(
    ("dims", "parts", "full", "offsets"),
    [
        ((0,), (4,), [8, 3], [[0, 0], [2, 0], [4, 0], [6, 0]]),
        ((-1,), (4,), [2, 12], [[0, 0], [0, 3], [0, 6], [0, 9]]),
        ((0, 1), (2, 2), [4, 6], [[0, 0], [0, 3], [2, 0], [2, 3]]),
    ],
)
def test_the_shards_of_a_colo_parameter_tile_the_whole(dims, parts, full, offsets):
    for place, offset in enumerate(offsets):
        shard = torch.nn.Parameter(torch.zeros(2, 3))
        shard.dist_spec = SimpleNamespace(dims=dims, num_partitions=parts)
        shard.is_replicate = lambda: False
        shard.process_group = SimpleNamespace(
            tp_local_rank=lambda place=place: place, tp_rank_list=lambda: [4, 5, 6, 7]
        )
        row = TorchBackend().row("Model", "weight", shard)
        placements = Placements({id(shard): row})

        _declare_shard(shard, placements)

        assert (row.full_shape, row.offset) == (full, offset)
        assert placements.groups[row.mesh[0].ranks] == [4, 5, 6, 7]


@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize(("offset", "end"), [(0, 3), (3, 10), (10, 12)])
def test_the_ranks_values_in_a_gemini_chunk_make_up_each_parameter(offset, end, is_gathered):
    whole, values = torch.arange(12), []
    for begin in (0, 4, 8):
        chunk = SimpleNamespace(
            tensors_info={"weight": SimpleNamespace(offset=offset, end=end)},
            payload=whole if is_gathered else whole[begin : begin + 4],
            shard_begin=begin,
            shard_end=begin + 4,
            is_gathered=is_gathered,
            keep_gathered=False,
        )
        values += _values(chunk, *_span(chunk, "weight")).tolist()

    assert values == list(range(offset, end))
