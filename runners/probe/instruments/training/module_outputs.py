"""Sketches what each module returns. Opt-in: it needs a forward hook on every module."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from ...backends.step_machine import callers
from ...core import Instrument
from ...device.cuda import capturing
from ...device.readback import then
from ...device.tensors import in_backward, local, tensors_in
from ...events import OutputRow, OutputsEvent
from ...models.registry import ModuleRegistry, is_hidden
from ...sketches.definition import INPUT
from ...sketches.kernel import joined, sketch
from ...variables import MODULE_OUTPUTS
from .sketches import Sketches, generator_states

MAX_PASSES = 64  # between two steps


class ModuleOutputs(Instrument):
    """Writes an `outputs` event for each outermost call of a module that has parameters."""

    name = "module_outputs"

    def attach(self) -> None:
        self._depth = 0
        self._names: dict[int, str] = {}  # of the modules in the pass under way, by id
        self._rows: list[OutputRow] = []
        self._sketches: list[Any] = []
        self._states: list[int] = []  # of the generators, as the pass began
        self._step = self._passes = 0
        if os.environ.get(MODULE_OUTPUTS, "") not in ("", "0"):
            self.probe.when_imported(self, "torch", self._watch)

    def _watch(self, torch: Any) -> None:
        hooks, listen = torch.nn.modules.module, self.probe.listener
        hooks.register_module_forward_pre_hook(listen(self, self._enter))
        hooks.register_module_forward_hook(listen(self, self._leave), always_call=True)

    def _enter(self, module: Any, args: Any) -> None:
        self._depth += 1
        if self._depth == 1 and self._wants(module):
            self._names = dict(_names(self._outermost(module), "", set()))
            self._states = generator_states()
            self._add(INPUT, args)

    def _outermost(self, module: Any) -> Any:
        """A script may call a model's parts one by one; they keep their names in the model."""
        modules = self.probe.instrument(ModuleRegistry).modules()
        parents = {id(child): parent for parent in modules for child in parent._modules.values()}
        while id(module) in parents:
            module = parents.pop(id(module))
        return module

    def _wants(self, root: Any) -> bool:
        step = self.probe.completed + 1
        if step != self._step:
            self._step, self._passes = step, 0
        is_tracing = sys.modules["torch"].jit.is_tracing()
        if in_backward() or capturing() or is_tracing or _is_inferring_shapes():
            return False
        due = self._passes < MAX_PASSES and self.probe.instrument(Sketches).is_due(step)
        return due and next(root.parameters(), None) is not None

    def _leave(self, module: Any, _args: Any, output: Any) -> None:
        self._depth = max(0, self._depth - 1)
        name = self._names.get(id(module))
        if name is not None and not capturing():  # a module may capture its own children
            self._add(name, output)
        if not self._depth and self._names:
            self._write(module.training)

    def _add(self, name: str, value: Any) -> None:
        torch = sys.modules["torch"]
        tensor = next(tensors_in(value), None)
        pending: Any = getattr(tensor, "_local_tensor", tensor)
        if hasattr(pending, "trigger_wait"):
            pending.trigger_wait()  # an asynchronous collective, whose result is not there yet
        if tensor is None or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return
        tensor = local(tensor)
        if tensor is None or tensor.layout is not torch.strided or tensor.is_nested:
            return
        if tensor.numel() and tensor.dim() and not (tensor.is_complex() or tensor.is_quantized):
            matrix = tensor.reshape(-1, tensor.shape[-1])
            matrix = matrix if matrix.is_floating_point() else matrix.float()
            self._sketches.append(sketch({len(self._rows): matrix}))
            (rows, columns), dtype = matrix.shape, str(tensor.dtype).removeprefix("torch.")
            self._rows.append(OutputRow(name, rows, columns, dtype))

    def _write(self, training: bool) -> None:
        event = OutputsEvent(
            step=self._step,
            training=bool(training) and sys.modules["torch"].is_grad_enabled(),
            random=generator_states() != self._states,
            modules=self._rows,
            sketches=then(joined, *self._sketches),
        )
        self._names, self._rows, self._sketches = {}, [], []
        self._passes += 1
        self.probe.take_rank()
        self.probe.release_step()
        self.probe.emit_late(event)


def _names(module: Any, name: str, named: set[int]) -> Iterator[tuple[int, str]]:
    """Each module's id and the user's name for it. A wrapper leaves its name to what it wraps."""
    named.add(id(module))
    hidden = [key for key in module._modules if is_hidden(module, key)]
    if not hidden:
        yield id(module), name
    for key, child in module._modules.items():
        if child is not None and id(child) not in named:
            yield from _names(child, name if key in hidden else f"{name}.{key}".lstrip("."), named)


def _is_inferring_shapes() -> bool:
    """A pipeline stage first runs its module on placeholders, to learn what it sends."""
    return any("inference" in one.co_name and "pipelining" in one.co_filename for one in callers())
