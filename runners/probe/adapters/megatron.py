"""Megatron-Core's optimizers, schedules and data-parallel wrapper."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from ..models.optimizers import Engine
from ..models.pieces import Piece
from ..models.placement import Axis, Placements
from ..models.registry import WRAPPERS
from .adapter import Adapter, ranks_of

_STEPPERS = {
    "optimizer.optimizer": ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"),
    "optimizer.layer_wise_optimizer": ("LayerWiseDistributedOptimizer",),
}
_SHARDED = "optimizer.distrib_optimizer"
_SCHEDULES = "pipeline_parallel.schedules"
_DATA_PARALLEL = "distributed.distributed_data_parallel"
_HALF = "transformer.module"
_HOME = "megatron.core."
_TIED = ["embedding.word_embeddings.weight", "output_layer.weight"]


class Megatron(Adapter):
    name = "megatron"
    modules = tuple(
        _HOME + name for name in (*_STEPPERS, _SHARDED, _SCHEDULES, _DATA_PARALLEL, _HALF)
    )

    _wrapper: Any = ()  # its DDP class, once that is imported
    _stepping = 0  # the id of the outermost optimizer

    def attach(self) -> None:
        self._groups: dict[int, int] = {}  # of sharded optimizers, by the id of a parameter
        self._kinds: list[type] = []
        self._freed: dict[int, Any] = {}  # losses, by the id of the tensor that held them
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        super().attach()

    def hook(self, module: Any) -> None:
        name, wrap = module.__name__.removeprefix(_HOME), self.probe.wrap
        for kind in (getattr(module, stepper) for stepper in _STEPPERS.get(name, ())):
            before, after = partial(self._before_step, kind), partial(self._after_step, kind)
            wrap(self, kind, "step", before, after)
            self._kinds.append(kind)
            if "prepare_grads" in vars(kind):
                wrap(self, kind, "prepare_grads", after=self._prepared)
        if name == _SHARDED:
            wrap(self, module.DistributedOptimizer, "__init__", self._sharding)
        elif name == _SCHEDULES:
            wrap(self, module, "deallocate_output_tensor", self._freeing)
            wrap(self, module, "backward_step", self._before_backward)
            steps = self.steps
            wrap(steps, module, "custom_backward", steps.begin_backward, steps.end_backward)
        elif name == _DATA_PARALLEL:
            self._wrapper = module.DistributedDataParallel
        elif name == _HALF:
            WRAPPERS.add(module.Float16Module)

    def _sharding(self, _: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """It goes on to forget the groups of the parameters that other ranks update."""
        for number, group in enumerate(optimizer.param_groups if optimizer else ()):
            self._groups.update(dict.fromkeys(map(id, group["params"]), number))

    def _freeing(self, output: Any, *args: Any, **kwargs: Any) -> None:
        """A pipeline's last stage also overwrites its loss, before the backward pass."""
        if getattr(output, "requires_grad", False) and output.numel() == 1:
            self._freed.setdefault(id(output), output.detach())

    def _before_backward(self, inputs: Any, outputs: Any, seeds: Any, *a: Any, **k: Any) -> None:
        output, seed = (own[0] if isinstance(own, list) else own for own in (outputs, seeds))
        if seed is None and getattr(output, "requires_grad", False):
            self.losses.expect(self._freed.pop(id(output), output))

    def _is_outermost(self, kind: type, optimizer: Any) -> bool:
        """A subclass's step calls that of its base."""
        return kind is next(own for own in type(optimizer).__mro__ if own in self._kinds)

    def _before_step(self, kind: type, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_outermost(kind, optimizer):
            return
        self._stepping = id(optimizer)
        self._freed.clear()
        self._stepped.add(optimizer)
        self.engines.begin(optimizer, partial(_Engine, self._groups))
        if _is_scaled(optimizer):
            self.engines.note(scale=optimizer.get_loss_scale())

    def _prepared(self, found: Any, optimizer: Any) -> None:
        if id(optimizer) == self._stepping and _is_scaled(optimizer):
            self.engines.note_overflow(bool(found))

    def _after_step(self, kind: type, result: Any, optimizer: Any, *a: Any, **k: Any) -> None:
        if not self._is_outermost(kind, optimizer):
            return
        norm = result[1]  # 0.0 where it does not clip
        clips = any(part.config.clip_grad > 0 for part in _parts(optimizer))
        self.engines.note(norm=norm if clips or hasattr(norm, "numel") or norm else None)
        self.engines.end(optimizer)

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        for model in modules:
            if isinstance(model, self._wrapper) and "dp_cp_group" in vars(model):
                _declare(model, placements)
        for part in (part for optimizer in self._stepped for part in _parts(optimizer)):
            _declare_pieces(part, placements)


def _declare(model: Any, placements: Placements) -> None:
    replicas = Axis("dp", ranks_of(model.dp_cp_group), data_parallel=True)
    across = ranks_of(model.tp_group)
    for parameter in model.parameters():
        own = vars(parameter)
        if not own.get("allreduce", True):  # an expert
            placements.declare(parameter, local=True)
            continue
        placements.declare(parameter, replicas)
        if own.get("tensor_model_parallel"):
            placements.declare(parameter, Axis("tp", across, f"shard:{own['partition_dim']}"))
        if own.get("shared_embedding"):
            placements.declare(parameter, tied=_TIED[::-1] if own.get("shared") else _TIED)


def _declare_pieces(part: Any, placements: Placements) -> None:
    if "shard_fp32_groups" not in vars(part):
        for piece in _pieces(part):
            placements.declare_pieces(piece.parameter, piece.parameter.shape, (), piece.held.dtype)
        return
    ranks = ranks_of(part.data_parallel_group)
    # A precision-aware optimizer keeps them in its state, in a form of its own.
    master = None if getattr(part.config, "use_precision_aware_optimizer", False) else "float32"
    for parameter in chain.from_iterable(buffer.params for buffer in part.buffers):
        placements.declare_pieces(parameter, parameter.shape, ranks, master)


def _pieces(part: Any) -> Iterator[Piece]:
    own = vars(part)

    def listed(*names: str) -> Iterator[Any]:
        return (tensor for name in names for group in own.get(name, ()) for tensor in group)

    for parameter, master in zip(listed("float16_groups"), listed("fp32_from_float16_groups")):
        yield Piece(parameter, 0, master.numel(), master)
    parameters = listed("model_float16_groups", "model_fp32_groups")
    masters = listed("shard_fp32_from_float16_groups", "shard_fp32_groups")
    shards = listed("shard_float16_groups", "shard_fp32_groups")
    for parameter, master, shard in zip(parameters, masters, shards):
        span = part._get_model_param_range_map(parameter)["param"]
        yield Piece(parameter, span.start, span.size, shard if master is None else master)


def _parts(optimizer: Any) -> list[Any]:
    chained = vars(optimizer).get("chained_optimizers")
    if chained is not None:
        return [part for link in chained for part in _parts(link)]
    return [] if optimizer.optimizer is None else [optimizer]


def _is_scaled(optimizer: Any) -> bool:
    return any(vars(part).get("grad_scaler") for part in _parts(optimizer))


class _Engine(Engine):
    def __init__(self, groups: dict[int, int], owner: Any) -> None:
        super().__init__(owner)
        self._groups = groups
        configs = (vars(part).get("ddp_config") for part in _parts(owner))
        if any(config and config.overlap_param_gather for config in configs):
            self.unsettled = "overlap_param_gather brings the weights together after the step"

    def optimizers(self) -> list[Any]:
        return [part.optimizer for part in _parts(self.owner)]

    def trained(self) -> list[list[Any]]:
        return [group for part in _parts(self.owner) for group in self._trained_by(part)]

    def _trained_by(self, part: Any) -> list[list[Any]]:
        own, held = vars(part), part.optimizer.param_groups
        if "float16_groups" in own:
            return [a + b for a, b in zip(own["float16_groups"], own["fp32_from_fp32_groups"])]
        if "buffers" not in own:
            return [group["params"] for group in held]
        groups: list[list[Any]] = [[] for _ in held]
        for buffer in own["buffers"]:
            for parameter in buffer.params:
                groups[self._groups.get(id(parameter), 0)].append(parameter)
        return groups

    def gradients(self, parameters: list[Any]) -> list[Any] | None:
        if any("buffers" in vars(part) for part in _parts(self.owner)):
            return None
        masters = (getattr(parameter, "main_param", None) for parameter in parameters)
        return [
            (own if master is None else master).grad for own, master in zip(parameters, masters)
        ]

    def pieces(self) -> list[Piece]:
        return [piece for part in _parts(self.owner) for piece in _pieces(part)]

    def gradient_of(self, held: Any) -> Any:
        return getattr(held, "decoupled_grad", held.grad)

    def max_norm(self) -> float | None:
        limits = {part.config.clip_grad for part in _parts(self.owner)}
        return max(limits.pop(), 0.0) or math.inf if len(limits) == 1 else None
