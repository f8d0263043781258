"""DeepSpeed's engine, with and without ZeRO."""

from __future__ import annotations

import math
import weakref
from typing import Any

from ..models.optimizers import Engine
from ..models.pieces import Piece
from ..models.placement import Axis, FlatSlices, Placements
from ..models.registry import WRAPPERS
from .adapter import Adapter, ranks_of
from .deepspeed_masters import is_known, masters_of, slice_of

# Where each of its optimizers keeps the model's parameters: ZeRO 1 and 2, bf16, fp16 and ZeRO 3.
_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")


class DeepSpeed(Adapter):
    name = "deepspeed"
    modules = ("deepspeed.runtime.engine",)

    def attach(self) -> None:
        # An engine takes its model past torch's hooks, so the registry does not know it.
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        super().attach()

    def hook(self, module: Any) -> None:
        kind, wrap = module.DeepSpeedEngine, self.probe.wrap
        WRAPPERS.add(kind)
        wrap(self, kind, "backward", self._before_backward)
        wrap(self, kind, "_take_model_step", self._before_step, self._after_step)
        wrap(self, module, "clip_grad_norm_", after=self._clipped)
        if hasattr(kind, "scale"):
            wrap(self, kind, "scale", self._scaling)

    def _before_backward(self, engine: Any, loss: Any, *args: Any, **options: Any) -> None:
        divided = options.get("scale_wrt_gas", True)
        self.losses.expect(loss, engine.gradient_accumulation_steps() if divided else 1)

    def _scaling(self, engine: Any, loss: Any) -> None:
        self.losses.expect(loss, engine.gradient_accumulation_steps())

    def _before_step(self, engine: Any, *args: Any, **kwargs: Any) -> None:
        self._stepped.add(engine)
        self.engines.begin(engine, _Engine)
        if engine.fp16_enabled():
            self.engines.note(scale=_loss_scale(engine.optimizer))

    def _clipped(self, norm: Any, *args: Any, **kwargs: Any) -> None:
        self.engines.note(norm=norm)

    def _after_step(self, _: None, engine: Any, *args: Any, **kwargs: Any) -> None:
        skipped = not engine.was_step_applied()
        if not skipped:
            self.engines.note(norm=_gradient_norm(engine))
        overflow = skipped if skipped or engine.fp16_enabled() else None
        self.engines.end(engine, overflow, int(engine.global_steps))

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        for engine in self._stepped:
            group = vars(engine).get("data_parallel_group")
            replicas = Axis("dp", ranks_of(group) if group else [], data_parallel=True)
            for parameter in engine.module.parameters():
                _declare(parameter, replicas, placements)
            for masters in masters_of(engine.optimizer):
                ranks = () if masters.group is None else ranks_of(masters.group)
                for parameter in masters.parameters:
                    shape = getattr(parameter, "ds_shape", parameter.shape)
                    placements.declare_pieces(parameter, shape, ranks, masters.dtype)


def _declare(parameter: Any, replicas: Axis, placements: Placements) -> None:
    if _is_sliced(parameter):
        shards = Axis("dp", ranks_of(parameter.ds_process_group), "shard:0", True)
        _, size = slice_of(parameter)  # its padding may be memory that was never written
        placements.declare(parameter, shards)
        placements.declare_flat(parameter, FlatSlices(lambda own: [own.ds_tensor.detach()[:size]]))
        placements.declare_pieces(parameter, parameter.ds_shape, shards.ranks)
    elif getattr(parameter, "allreduce", True):
        placements.declare(parameter, replicas)
    else:  # an expert
        placements.declare(parameter, local=True)


def _is_sliced(parameter: Any) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def _loss_scale(optimizer: Any) -> Any:
    for holder in (optimizer, getattr(optimizer, "loss_scale_config", None)):
        if (scale := getattr(holder, "cur_scale", None)) is not None:
            return float(scale)
    return None


def _gradient_norm(engine: Any) -> Any:
    norm, optimizer = engine.get_global_grad_norm(), engine.optimizer
    if norm is None or not is_known(optimizer):
        return norm or None  # 0 may mean that it has taken none
    is_scaled = type(optimizer).__name__ == "FP16_UnfusedOptimizer"
    return norm / (_loss_scale(optimizer) or 1) if is_scaled else norm


class _Engine(Engine):
    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        if getattr(owner, "zenflow", False):
            self.unsettled = "ZenFlow applies a part of each update later"
        elif type(owner.basic_optimizer).__name__ == "ZeroOneAdam":
            self.unsettled = "under 0/1 Adam they are meant to differ"

    def optimizers(self) -> list[Any]:
        return [self.owner.basic_optimizer]

    def trained(self) -> list[list[Any]]:
        optimizer = self.owner.optimizer
        name = next((name for name in _GROUPS if name in vars(optimizer)), None)
        if name is None:
            return [group["params"] for group in optimizer.param_groups]
        parts = getattr(optimizer, name)
        numbers = getattr(optimizer, "sub_group_to_group_id", range(len(parts)))
        groups: list[list[Any]] = [[] for _ in self.settings()]
        for place, part in enumerate(parts):
            groups[numbers[place]] += part
        return groups

    def gradients(self, parameters: list[Any]) -> list[Any] | None:
        if self.owner.optimizer is not self.owner.basic_optimizer:
            return None
        return [parameter.grad for parameter in parameters]

    def pieces(self) -> list[Piece]:
        found = [piece for masters in masters_of(self.owner.optimizer) for piece in masters.pieces]
        updated = {id(piece.parameter) for piece in found}
        frozen = (own for own in self.owner.module.parameters() if id(own) not in updated)
        return found + [Piece(p, *slice_of(p), p.ds_tensor) for p in frozen if _is_sliced(p)]

    def gradient_of(self, held: Any) -> Any:
        # ZeRO puts Muon's update in the place of the gradient.
        muon = (group["params"] for group in self.settings() if group.get("use_muon"))
        is_update = self.owner.zero_optimization() and any(p is held for ps in muon for p in ps)
        return None if is_update else held.grad

    def max_norm(self) -> float:
        return float(self.owner.gradient_clipping() or math.inf)

    def gradient_scale(self, options: dict[str, Any]) -> Any:
        return 1 / (options.get("grad_scale") or 1)  # DeepSpeedCPUAdam multiplies by it
