"""torch's RPC: distributed autograd, and an optimizer that steps in TorchScript on each owner."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ..backends.torch_steps import keep_scriptable
from ..events import WarningEvent
from ..models.optimizers import Engine
from .adapter import Adapter


class Rpc(Adapter):
    name = "rpc"
    modules = ("torch.distributed.autograd", "torch.distributed.optim.optimizer")

    def attach(self) -> None:
        self._made: weakref.WeakKeyDictionary[Any, _Engine] = weakref.WeakKeyDictionary()
        super().attach()

    def hook(self, module: Any) -> None:
        wrap = self.probe.wrap
        if hasattr(module, "DistributedOptimizer"):
            wrap(self, module.DistributedOptimizer, "__init__", after=self._created)
            wrap(self, module.DistributedOptimizer, "step", self._before_step, self._after_step)
        elif hasattr(module, "backward"):
            wrap(self.steps, module, "backward", self._before_backward, self.steps.end_backward)
            keep_scriptable(module.backward, "aten::dist_backward")

    def _before_backward(self, contextId: int, roots: Any, *args: Any, **kwargs: Any) -> None:
        self.steps.begin_backward(roots)

    def _created(self, _: None, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        self._made[optimizer] = _Engine(optimizer, *args, **kwargs)

    def _before_step(self, optimizer: Any, context_id: int) -> None:
        if (engine := self._made.get(optimizer)) is None:
            return
        engine.context = context_id
        self.engines.begin(optimizer, lambda _: engine)
        self.steps.show_engine_gradients()
        if engine.has_remote and self.probe.log.rank is not None:
            engine.has_remote = False
            unseen = "the parameters that a DistributedOptimizer updates on other RPC workers."
            self.probe.emit(WarningEvent(message=unseen))

    def _after_step(self, _: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self.engines.end(optimizer)


class _Engine(Engine):
    """Takes a DistributedOptimizer's arguments. It ends with that, which holds the same tensors."""

    def __init__(
        self, owner: Any, /, optimizer_class: type, params_rref: Any, *args: Any, **options: Any
    ) -> None:
        super().__init__(owner)
        references = params_rref if isinstance(params_rref, (list, tuple)) else []
        self._own = [one.local_value() for one in references if one.is_owner()]
        self._options = {**options, "lr": args[0]} if args else options
        self.has_remote = len(self._own) < len(references) or not references
        self.kind, self.context = optimizer_class.__name__, 0

    def settings(self) -> list[dict[str, Any]]:
        return [self._options]

    def trained(self) -> list[list[Any]]:
        return [self._own]

    def gradients(self, parameters: list[Any]) -> list[Any] | None:
        autograd = sys.modules["torch.distributed.autograd"]
        found = {id(one): own for one, own in autograd.get_gradients(self.context).items()}
        return [found.get(id(parameter)) for parameter in parameters]
