"""Lets ColossalAI 0.2.8 run on gloo and a CPU. Import it first."""

import sys
import types

import torch
import torch.distributed as dist

# Its tracer refuses torch 2. Only this estimate of memory imports it, and no job here uses that.
_estimate = types.SimpleNamespace(StaticMemStatsCollector=None)
sys.modules["colossalai.gemini.memory_tracer.static_memstats_collector"] = _estimate

import colossalai  # noqa: E402
import cuda_on_cpu  # noqa: E402, F401
from colossalai.context import ParallelMode, add_seed, set_mode  # noqa: E402
from colossalai.core import global_context as gpc  # noqa: E402
from colossalai.logging import get_dist_logger  # noqa: E402
from colossalai.nn._ops import _utils  # noqa: E402
from colossalai.tensor import DistSpecManager  # noqa: E402


# Its own versions of these two assert that the tensor is on a GPU.
def _reduce(term, group):
    dist.all_reduce(term, group=group.tp_process_group())
    return term


def _gather(shard, spec, group):
    shards = [torch.empty_like(shard) for _ in range(group.tp_world_size())]
    dist.all_gather(shards, shard.contiguous(), group=group.tp_process_group())
    return torch.cat(shards, *spec.dims)


DistSpecManager._gather, _utils._reduce = staticmethod(_gather), _reduce
get_dist_logger("ProcessGroup").set_level("WARNING")


def launch(seed=0, **config):
    colossalai.launch_from_torch(config, seed=seed, verbose=False)
    # It keeps a generator for each of these modes only where it has a GPU.
    splits = ParallelMode.PIPELINE, ParallelMode.TENSOR
    stage, shard = (gpc.get_local_rank(mode) if gpc.is_initialized(mode) else 0 for mode in splits)
    add_seed(ParallelMode.DATA, seed)
    add_seed(ParallelMode.TENSOR, seed + 1024 * stage + shard)
    set_mode(ParallelMode.DATA)
