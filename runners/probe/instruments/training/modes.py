"""Records which of the trained modules are in eval mode, where the mode makes a difference.

A step reads the flags of a few layers, and all of them only when one of those has changed.
"""

from __future__ import annotations

import re
import sys
import weakref
from typing import Any, NamedTuple

from ...backends.torch_steps import TorchSteps
from ...core import Instrument, Step
from ...events import EvalModule, ModeEvent
from ...models.calls import ModuleCalls, forward_code, is_from_library, prefixes_of
from ...models.naming import named_modules

MAX_SENTINELS = 16
READ_ALL_EVERY = 64  # steps
MAX_OPTIMIZERS = 16
MAX_WATCHES = 32  # some scripts call `eval` in every step

_DROP_RATE = re.compile(r"drop(out|_?prob|_?path|_?rate)|[_r]p?drop$")


def is_batch_norm(module: Any) -> bool:
    return isinstance(module, sys.modules["torch"].nn.modules.batchnorm._BatchNorm)


def _kind(module: Any) -> str | None:
    """What makes this module itself go by the mode."""
    if is_batch_norm(module):
        return "BatchNorm" if module.track_running_stats else None
    if isinstance(module, sys.modules["torch"].nn.modules.dropout._DropoutNd):
        return "dropout" if module.p else None
    rates = [v for name, v in vars(module).items() if type(v) is float and _DROP_RATE.search(name)]
    if rates:
        return "dropout" if any(rates) else None
    names = getattr(forward_code(module), "co_names", ())
    calls_dropout = "training" in names and any(name.startswith("dropout") for name in names)
    is_attribute = any(hasattr(module, name) for name in names if name.startswith("dropout"))
    return "dropout" if calls_dropout and not (is_attribute or is_from_library(module)) else None


class _Layer(NamedTuple):
    kind: str
    model: str
    # The modules around it that have parameters in training, the outermost first.
    path: list[tuple[str, weakref.ref[Any]]]
    module: weakref.ref[Any]


class _Trained:
    """The layers of what one optimizer trains."""

    def __init__(self, step: Step, models: dict[str, Any]) -> None:
        rows = [step.rows[at] for at in step.held if step.rows[at].trainable]
        self.signature = [(row.model, row.name) for row in rows]
        self.layers: list[_Layer] = []
        for name, root in models.items():
            trained = {one for row in rows if row.model == name for one in prefixes_of(row.name)}
            if trained:
                self._add(name, dict(named_modules(root)), trained)
        # One of each kind from each of the models' main parts.
        parts = {(one.kind, one.model, one.path[:2][-1][0]): one for one in reversed(self.layers)}
        self.sentinels = [one.module for one in parts.values()][:MAX_SENTINELS]
        self.flags: list[tuple[weakref.ref[Any], bool]] = []  # theirs, when last read
        self.read_at = 0  # the step at which all are read in any case

    def _add(self, model: str, modules: dict[str, Any], trained: set[str]) -> None:
        for prefix, module in modules.items():
            if (kind := _kind(module)) is not None:
                around = dict.fromkeys([*prefixes_of(prefix), prefix])
                # A BatchNorm layer that is alone in eval mode has been put there on purpose.
                path = [
                    (one.rstrip("."), weakref.ref(modules[one]))
                    for one in around
                    if one in trained and not is_batch_norm(modules[one])
                ]
                if path:
                    self.layers.append(_Layer(kind, model, path, weakref.ref(module)))

    def in_eval(self) -> list[EvalModule]:
        found: dict[tuple[str, str], set[str]] = {}
        for layer in self.layers:
            if not _is_training(layer.module):
                outermost = next((name for name, one in layer.path if not _is_training(one)), None)
                if outermost is not None:
                    found.setdefault((layer.model, outermost), set()).add(layer.kind)
        return [
            EvalModule(model=model, name=name, layers=sorted(kinds))
            for (model, name), kinds in found.items()
        ]


def _is_training(reference: weakref.ref[Any]) -> bool:
    return getattr(reference(), "training", True)


class Modes(Instrument):
    name = "modes"

    def attach(self) -> None:
        self._calls = self.probe.instrument(ModuleCalls)
        self.on_rank()
        self.probe.when_imported(self, "torch", self._hook)

    def _hook(self, torch: Any) -> None:
        self.probe.wrap(self, torch.nn.Module, "eval", before=self._evaluating)

    def on_rank(self) -> None:
        self._trained: dict[int, tuple[Any, _Trained]] = {}  # by optimizer, with its rows
        self._written: dict[int, list[EvalModule]] = {}
        self._validated: bool | None = None
        self._watches = 0
        self._has_layers = False

    def _evaluating(self, module: Any) -> None:
        """Whether a validation follows tells an oversight from a choice to train in eval mode."""
        if self._has_layers and not is_batch_norm(module) and self._validated is not False:
            self._watches += 1
            is_watched = self._watches <= MAX_WATCHES and self._calls.watch(self, self._called)
            self._validated = False if is_watched else None

    def _called(self, module: Any, args: Any) -> None:
        if not module.training and not sys.modules["torch"].is_grad_enabled():
            self._validated = True
            self._calls.unwatch(self)

    def after_update(self, step: Step) -> None:
        validated, self._validated = self._validated, None
        if validated is False:
            self._calls.unwatch(self)
        if (number := step.optimizer_number) >= MAX_OPTIMIZERS:
            return
        rows, trained = self._trained.get(number, (None, None))
        if trained is None or rows is not step.rows:
            trained = self._describe(step, trained)
        for reference, was_training in trained.flags:
            if getattr(reference(), "training", True) is not was_training:
                break
        else:
            if step.number < trained.read_at:
                return
        self._read(step, trained, validated)

    def _read(self, step: Step, trained: _Trained, validated: bool | None) -> None:
        number = step.optimizer_number
        modules, is_first = trained.in_eval(), trained.read_at == 0
        trained.flags = [(one, _is_training(one)) for one in trained.sentinels]
        trained.read_at = step.number + READ_ALL_EVERY
        if modules != self._written.get(number, []):
            self._written[number] = modules
            event = ModeEvent(step=step.number, optimizer=number, modules=modules, first=is_first)
            event.validated = validated
            self.probe.emit_late(event)

    def _describe(self, step: Step, trained: _Trained | None) -> _Trained:
        """The rows of a GAN may change at every step, while each optimizer's stay the same."""
        rows = (step.rows[at] for at in step.held)
        if trained is None or trained.signature != [(r.model, r.name) for r in rows if r.trainable]:
            trained = _Trained(step, self.probe.instrument(TorchSteps).table.models())
            self._has_layers |= bool(trained.layers)
        self._trained[step.optimizer_number] = step.rows, trained
        return trained
