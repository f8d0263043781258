"""Knows OneFlow's live modules and their ties. It has no registration hooks, as torch does."""

from __future__ import annotations

import weakref
from typing import Any

from ...models.registry import Registry


class Modules(Registry):
    name = library = "oneflow"

    def _hook(self, flow: Any) -> None:
        base, wrap = flow.nn.Module, self.probe.wrap

        def assigning(module: Any, name: str, value: Any) -> None:
            if issubclass(type(value), base):
                self._child(module, name, value)

        wrap(self, base, "__setattr__", before=assigning)
        wrap(self, base, "add_module", after=self._added)
        wrap(self, base, "register_parameter", before=self._registering)
        wrap(self, base, "_apply", after=self._converted)
        wrap(self, base, "__setstate__", after=self._copied)

    # The parameters bear OneFlow's own names, since scripts pass them by keyword too.
    def _added(self, _: None, parent: Any, name: str, module: Any) -> None:
        self._child(parent, name, module)

    def _registering(self, module: Any, name: str, param: Any) -> None:
        if "_parameters" in vars(module):
            self._parameter(module, name, param)

    def _converted(self, _: Any, module: Any, fn: Any) -> None:
        """`to_global` puts new parameters in place without registering them."""
        for name, parameter in module._parameters.items():
            self._first_owners[id(parameter)] = (weakref.ref(module), name)
