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
        self._made: weakref.WeakKeyDictionary[Any, _Made] = weakref.WeakKeyDictionary()
        super().attach()

    def hook(self, module: Any) -> None:
        wrap = self.probe.wrap
        if hasattr(module, "DistributedOptimizer"):
            wrap(self, module.DistributedOptimizer, "__init__", after=self._created)
            wrap(self, module.DistributedOptimizer, "step", self._before_step, self._after_step)
        elif hasattr(module, "backward"):
            self.steps.follow_backward(module, "backward", _roots)
            keep_scriptable(module.backward, "aten::dist_backward")

    def _created(
        self,
        _: None,
        optimizer: Any,
        optimizer_class: Any,
        params_rref: Any,
        *args: Any,
        **options: Any,
    ) -> None:
        references = params_rref if isinstance(params_rref, (list, tuple)) else []
        own = [one.local_value() for one in references if one.is_owner()]
        if args:
            options["lr"] = args[0]
        has_remote = len(own) < len(references) or not references
        self._made[optimizer] = _Made(optimizer_class.__name__, own, options, has_remote)

    def _before_step(self, optimizer: Any, context_id: int) -> None:
        if (made := self._made.get(optimizer)) is None:
            return
        made.context = context_id
        self.engines.begin(made, _Engine)
        self.steps.show_engine_gradients()
        if made.has_remote and self.probe.log.rank is not None:
            made.has_remote = False
            unseen = "the parameters that a DistributedOptimizer updates on other RPC workers."
            self.probe.emit(WarningEvent(message=unseen))

    def _after_step(self, _: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if (made := self._made.get(optimizer)) is not None:
            self.engines.end(made)


def _roots(contextId: int, roots: Any, *args: Any, **kwargs: Any) -> tuple[Any, None]:
    return roots, None


class _Made:
    """What a DistributedOptimizer was given. It ends with the optimizer, which holds the same."""

    def __init__(
        self, kind: str, own: list[Any], options: dict[str, Any], has_remote: bool
    ) -> None:
        self.kind, self.own, self.options, self.has_remote = kind, own, options, has_remote
        self.context = 0


class _Engine(Engine):
    def __init__(self, owner: _Made) -> None:
        super().__init__(owner)
        self.kind = owner.kind

    def settings(self) -> list[dict[str, Any]]:
        return [self.owner.options]

    def trained(self) -> list[list[Any]]:
        return [self.owner.own]

    def gradients(self, parameters: list[Any]) -> list[Any] | None:
        autograd = sys.modules["torch.distributed.autograd"]
        found = {id(one): own for one, own in autograd.get_gradients(self.owner.context).items()}
        return [found.get(id(parameter)) for parameter in parameters]
