"""ColossalAI's booster: its optimizer wrappers, its gradient scaler and its hybrid parallelism."""

from __future__ import annotations

import operator
import weakref
from functools import partial
from typing import Any

from ..device.readback import fetch_number, then
from ..models.placement import Axis, Placements
from ..models.registry import WRAPPERS
from .adapter import Adapter, ranks_of
from .colossalai_gemini import GeminiEngine, declare_chunks
from .colossalai_optimizers import MixedPrecisionEngine, WrapperEngine, ZeroEngine

_HYBRID = "colossalai.booster.plugin.hybrid_parallel_plugin"
_GEMINI = "colossalai.zero.gemini.gemini_ddp"
_SCALER = "colossalai.amp.naive_amp.mixed_precision_mixin.fp16"
_WRAPPER = "colossalai.interface.model"
_OPTIMIZERS: dict[str, tuple[str, type[WrapperEngine]]] = {
    "colossalai.amp.naive_amp.mixed_precision_optimizer": (
        "MixedPrecisionOptimizer",
        MixedPrecisionEngine,
    ),
    "colossalai.zero.low_level.low_level_optim": ("LowLevelZeroOptimizer", ZeroEngine),
    "colossalai.zero.gemini.gemini_optimizer": ("GeminiOptimizer", GeminiEngine),
    _HYBRID: ("HybridParallelNaiveOptimizer", WrapperEngine),
}


class ColossalAI(Adapter):
    name = "colossalai"
    modules = (_WRAPPER, _SCALER, _GEMINI, *_OPTIMIZERS)

    # Its classes of models, once they are imported.
    _hybrid: Any = ()
    _gemini: Any = ()

    def attach(self) -> None:
        self._engines: weakref.WeakSet[WrapperEngine] = weakref.WeakSet()
        super().attach()

    def hook(self, module: Any) -> None:
        name, wrap = module.__name__, self.probe.wrap
        if name == _WRAPPER:
            WRAPPERS.add(module.ModelWrapper)
        elif name == _SCALER:
            scaler = module.FP16MixedPrecisionMixin
            wrap(self, scaler, "pre_backward", lambda _, loss: self.losses.expect(loss))
            wrap(self, scaler, "should_skip_step", self._checking, self._checked)
        elif name == _GEMINI:
            self._gemini = module.GeminiDDP
        # The releases of the legacy API have some of these modules, with other classes in them.
        elif hasattr(module, "OptimizerWrapper"):
            optimizer, engine = _OPTIMIZERS[name]
            before = partial(self._before, partial(self._new_engine, engine))
            wrap(self, getattr(module, optimizer), "step", before, self._after)
        if name == _HYBRID:
            self._hybrid = module.HybridParallelModule

    def _new_engine(self, kind: type[WrapperEngine], optimizer: Any) -> WrapperEngine:
        self._engines.add(engine := kind(optimizer))
        return engine

    def _before(self, new_engine: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(optimizer, "require_grad_sync", True):  # otherwise it is accumulating
            self._skipped, self._scale = False, 1.0
            self.engines.begin(optimizer, new_engine)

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
            elif isinstance(model, self._gemini) and "module" in model._modules:
                declare_chunks(model, placements)
        for engine in self._engines:
            engine.declare(placements)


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
            shards = Axis("tp", across, f"shard:{next(iter(dims), parameter.ndim - 1)}")
            placements.declare(parameter, replicas, shards)
        else:
            placements.declare(parameter, replicas)
