"""ColossalAI's booster: its optimizer wrappers, its gradient scaler and its hybrid parallelism."""

from __future__ import annotations

import operator
from typing import Any

from ..device.readback import fetch_number, then
from ..models.optimizers import Engine
from ..models.placement import Axis, Placements
from ..models.registry import WRAPPERS
from .adapter import Adapter, ranks_of

_HYBRID = "colossalai.booster.plugin.hybrid_parallel_plugin"
_SCALER = "colossalai.amp.naive_amp.mixed_precision_mixin.fp16"
_WRAPPER = "colossalai.interface.model"
_OPTIMIZERS = {
    "colossalai.amp.naive_amp.mixed_precision_optimizer": "MixedPrecisionOptimizer",
    "colossalai.zero.low_level.low_level_optim": "LowLevelZeroOptimizer",
    _HYBRID: "HybridParallelNaiveOptimizer",
}


class ColossalAI(Adapter):
    name = "colossalai"
    modules = (_WRAPPER, _SCALER, *_OPTIMIZERS)

    _hybrid: Any = ()  # its class of models, once that is imported

    def hook(self, module: Any) -> None:
        name, wrap = module.__name__, self.probe.wrap
        if name == _WRAPPER:
            WRAPPERS.add(module.ModelWrapper)
        elif name == _SCALER:
            scaler = module.FP16MixedPrecisionMixin
            wrap(self, scaler, "pre_backward", lambda _, loss: self.losses.expect(loss))
            wrap(self, scaler, "should_skip_step", self._checking, self._checked)
        else:
            wrap(self, getattr(module, _OPTIMIZERS[name]), "step", self._before, self._after)
        if name == _HYBRID:
            self._hybrid = module.HybridParallelModule

    def _before(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(optimizer, "require_grad_sync", True):  # otherwise it is accumulating
            self._skipped, self._scale = False, 1.0
            self.engines.begin(optimizer, _Engine)

    def _checking(self, scaler: Any) -> None:
        self._scale = fetch_number(scaler.grad_scaler.scale)
        self.engines.note(scale=self._scale)

    def _checked(self, found: bool, scaler: Any) -> None:
        self._skipped = found
        self.engines.note_overflow(bool(found))

    def _after(self, _: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(optimizer, "require_grad_sync", True):
            scaled = getattr(optimizer, "_current_grad_norm", None)
            if scaled is not None and not self._skipped:
                self.engines.note(norm=then(operator.truediv, fetch_number(scaled), self._scale))
            self.engines.end(optimizer)

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        for model in modules:
            if isinstance(model, self._hybrid) and "module" in model._modules:
                _declare(model, placements)


def _declare(model: Any, placements: Placements) -> None:
    replicas = Axis("dp", ranks_of(model.dp_group), data_parallel=True)
    across = ranks_of(model.tp_group)
    for number, stages in enumerate(model.shared_params):
        if (stage := model.stage_manager.stage) in stages:
            # The other stages' modules, and so their names, are gone from this rank.
            labels = [f"shared{number}@stage{own}" for own in sorted(stages, key=stage.__ne__)]
            placements.declare(stages[stage], tied=labels)
    for parameter in model.parameters():
        own = vars(parameter)
        if "ep_group" in own:
            placements.declare(parameter, local=True)
        elif "dist_layout" in own or "shard_fn" in own:
            layout = own.get("dist_layout")
            dims = () if layout is None else layout.sharding_spec.dim_partition_dict
            shards = Axis("tp", across, f"shard:{next(iter(dims), parameter.dim() - 1)}")
            placements.declare(parameter, replicas, shards)
        else:
            placements.declare(parameter, replicas)


class _Engine(Engine):
    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        if getattr(owner, "_overlap_allgather", False):
            self.unsettled = "overlap_allgather brings the weights together after the step"

    def optimizers(self) -> list[Any]:
        return [self.owner.optim]

    def trained(self) -> list[list[Any]]:
        own = vars(self.owner)
        if "_working_param_groups" in own:  # ZeRO
            return list(own["_working_param_groups"].values())
        working = own.get("master_to_working_map", {})
        return [[working.get(held, held) for held in group["params"]] for group in self.settings()]

    def gradients(self, parameters: list[Any]) -> list[Any] | None:
        own = vars(self.owner)
        if "_working_param_groups" in own:
            return None
        masters = own.get("working_to_master_map", {})
        return [masters.get(parameter, parameter).grad for parameter in parameters]
