"""ColossalAI's legacy API: `colossalai.initialize`, its fp16 optimizer, and `ColoParameter`.

Up to release 0.3.2 it is the package itself, and since then `colossalai.legacy`.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any

from ..instruments.training.clipping import Clipping
from ..models.placement import Axis, Placements
from ..models.registry import WRAPPED_AS, WRAPPERS
from .adapter import Adapter, ranks_of
from .colossalai_optimizers import WrapperEngine

_OPTIMIZER = "amp.naive_amp._fp16_optimizer"
_ENGINE = "engine._base_engine"
_CONTEXT = "context.parallel_context"
_CLIPPING = "utils.common"
_LAYERS = "nn.layer.colossalai_layer._utils"
_DATA_PARALLEL = "nn.parallel.data_parallel"
_HALF = {"amp.naive_amp.naive_amp": "NaiveAMPModel", "amp.torch_amp.torch_amp": "TorchAMPModel"}
_PARTS = (_OPTIMIZER, _ENGINE, _CONTEXT, _CLIPPING, _LAYERS, _DATA_PARALLEL, *_HALF)


class ColossalAILegacy(Adapter):
    name = "colossalai"
    modules = tuple(f"colossalai.{home}{part}" for home in ("", "legacy.") for part in _PARTS)

    _context: Any = None  # has the process groups
    _data_parallel: Any = ()  # its DDP class, once that is imported

    def attach(self) -> None:
        self._initialized: weakref.WeakSet[Any] = weakref.WeakSet()  # models
        self._engines: weakref.WeakSet[WrapperEngine] = weakref.WeakSet()
        super().attach()

    def hook(self, module: Any) -> None:
        part = module.__name__.removeprefix("colossalai.").removeprefix("legacy.")
        wrap = self.probe.wrap
        if part == _OPTIMIZER:
            optimizer = module.FP16Optimizer
            wrap(self, optimizer, "backward", lambda _, loss: self.losses.expect(loss))
            wrap(self, optimizer, "step", self._before, self._after)
            wrap(self, optimizer, "_check_overflow", after=self._checked)
        elif part == _ENGINE:
            wrap(self, module.Engine, "__init__", after=self._initialize)
        elif part == _CONTEXT:
            self._context = module.global_context
        elif part == _CLIPPING:
            for name in {"clip_grad_norm", "clip_grad_norm_fp32"} & vars(module).keys():
                wrap(self, module, name, after=self._clipped)
        elif part == _LAYERS:
            WRAPPERS.add(module.ColossalaiModule)
        elif part == _DATA_PARALLEL:
            self._data_parallel = module.ColoDDP
            WRAPPERS.add(module.ColoDDP)
        else:
            WRAPPED_AS[getattr(module, _HALF[part])] = "model"

    def _initialize(self, _: None, engine: Any, *args: Any, **kwargs: Any) -> None:
        self._initialized.add(engine.model)

    def _new_engine(self, optimizer: Any) -> WrapperEngine:
        self._engines.add(engine := _HalfPrecisionEngine(optimizer))
        return engine

    def _before(self, optimizer: Any) -> None:
        self.engines.begin(optimizer, self._new_engine)
        self.engines.note(scale=optimizer.loss_scale)

    def _checked(self, found: bool, optimizer: Any) -> None:
        self.engines.note_overflow(bool(found))

    def _after(self, _: Any, optimizer: Any) -> None:
        self.engines.end(optimizer)

    def _clipped(self, norm: Any, parameters: Any, max_norm: Any, norm_type: Any = 2) -> None:
        # After an overflow it is called with no gradients, only to join the all-reduce.
        if norm_type == 2 and norm:
            self.probe.instrument(Clipping).take(norm)

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        for model in self._initialized:
            _declare_initialized(model, self._context, placements)
        for model in modules:
            # Its subclass, the first Gemini, keeps no whole parameters.
            if isinstance(model, self._data_parallel) and "gemini_manager" not in vars(model):
                _declare_replicas(model, placements)
        held = {id(one): one for module in modules for one in module._parameters.values()}
        for key in held.keys() & placements.rows.keys():
            _declare_shard(held[key], placements)
        for engine in self._engines:
            engine.declare(placements)


def _declare_initialized(model: Any, context: Any, placements: Placements) -> None:
    groups = {mode.value: ranks for mode, ranks in context._ranks_in_group.items()}
    replicas = Axis("dp", groups.get("data", ()), data_parallel=True)
    rank, ties = context.get_global_rank(), Counter[Any]()
    for parameter in model.parameters():
        own, row = vars(parameter), placements.rows.get(id(parameter))
        if row is None or "colo_attr" in own:  # which its first ZeRO has sharded
            continue
        if "moe_info" in own:
            placements.declare(parameter, local=True)
        elif not _is_shard(parameter):
            placements.declare(parameter, replicas)
        if own.get("is_tensor_parallel"):
            by_rows = "Col" in row.module or "VocabParallel" in row.module
            how = f"shard:{0 if by_rows else parameter.ndim - 1}"
            placements.declare(parameter, Axis("tp", groups.get("tensor", ()), how))
        if (stages := own.get("pipeline_shared_module_pg")) is not None:
            # The stages all-reduce these gradients as one buffer, so they have them in one order.
            ties[stages] += 1
            holders = sorted(ranks_of(stages), key=rank.__ne__)
            placements.declare(parameter, tied=[f"shared{ties[stages]}@rank{r}" for r in holders])


def _declare_replicas(model: Any, placements: Placements) -> None:
    if (group := vars(model).get("process_group")) is not None:
        replicas = Axis("dp", group.dp_rank_list(), data_parallel=True)
        for parameter in model.parameters():
            if vars(parameter).get("_ddp_to_ignore"):
                placements.declare(parameter, local=True)
            else:
                placements.declare(parameter, replicas)


def _is_shard(parameter: Any) -> bool:
    return "dist_spec" in vars(parameter) and not parameter.is_replicate()


def _declare_shard(parameter: Any, placements: Placements) -> None:
    """A `ColoParameter`'s ranks count through its sharded dimensions, the last one fastest."""
    if not _is_shard(parameter):
        return
    spec, group, row = parameter.dist_spec, parameter.process_group, placements.rows[id(parameter)]
    full, offset, place = list(parameter.shape), [0] * parameter.ndim, group.tp_local_rank()
    for dim, parts in reversed(list(zip(spec.dims, spec.num_partitions))):
        place, part = divmod(place, parts)
        offset[dim], full[dim] = part * full[dim], parts * full[dim]
    row.full_shape, row.offset = full, offset
    how = f"shard:{spec.dims[0] % parameter.ndim}"
    placements.declare(parameter, Axis("tp", group.tp_rank_list(), how))


class _HalfPrecisionEngine(WrapperEngine):
    def optimizers(self) -> list[Any]:
        return [self.owner.optimizer]

    def masters(self) -> Iterable[tuple[Any, Any]]:
        owner = self.owner
        return zip(chain(*owner._fp16_param_groups), chain(*owner._fp32_master_param_groups))
