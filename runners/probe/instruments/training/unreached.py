"""Records how the modules ran whose parameters get no gradient.

Marks are looked at now and then. Only when a parameter has lacked its gradient twice are the
forward calls of one step watched, so a job in which everything learns is never watched.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...backends.torch_steps import TorchSteps
from ...checksums.gradient_marks import ZERO
from ...core import Instrument, Step
from ...device.readback import is_ready, resolve
from ...events import ParameterRow, UnreachedEvent, UnreachedModule
from ...log import unpack
from ...models.calls import ModuleCalls, is_from_library, is_in_checkpoint, prefixes_of
from ...models.naming import named_modules
from .ignored_outputs import IgnoredOutputs

FIRST_STEP, FIRST_STRIDE, STRIDE, MAX_STRIDE = 4, 4, 8, 64  # of the looks at the marks
STRIDE_SHARE = 32  # later on, the stride is the steps so far over this
MAX_PAUSE = 512  # steps between two watches, where experts keep dropping out
MAX_WATCHED = 16  # steps, if the optimizer does not step again

_ADAPTER = re.compile(r"(?:^|[._])(?:lora|adapters?|ia3)(?:[._]|$)", re.IGNORECASE)
_RAN = ("never", "bypassed", "no_grad", "checkpoint", "grad")  # each outweighs those before it


@dataclass
class _Looks:
    """At one optimizer's marks. The sets hold a model and a name for each parameter."""

    due: int = FIRST_STEP
    waiting: tuple[Any, list[int], Any] | None = None  # the arguments of `see`
    last: set[tuple[str, str]] = field(default_factory=set)
    missing: set[tuple[str, str]] = field(default_factory=set)  # at the last two
    described: set[tuple[str, str]] = field(default_factory=set)

    def see(self, rows: Sequence[ParameterRow], held: list[int], packed: str) -> None:
        marks = unpack("H", packed)
        if len(marks) != len(rows):
            return
        absent = [rows[at] for at in held if marks[at] <= ZERO]
        if len(absent) < len(held):  # a step at which nothing learns says nothing of a part
            now = {(row.model, row.name) for row in absent if row.trainable and not row.flat}
            self.last, self.missing, self.described = now, now & self.last, now & self.described


@dataclass
class _Calls:
    """Of one step, by the id of a module."""

    outputs: IgnoredOutputs
    ran: dict[int, tuple[int, bool]] = field(default_factory=dict)  # a place in `_RAN`; the mode
    without_grad: set[int] = field(default_factory=set)

    def see(self, module: Any, args: tuple[Any, ...]) -> None:
        torch, key = sys.modules["torch"], id(module)
        if not self.ran:
            self.outputs.begin()
        if args and type(args[0]) is torch.Tensor and not args[0].numel():
            return  # an expert to which nothing was routed
        how = "grad" if torch.is_grad_enabled() else "no_grad"
        if how == "no_grad" and key not in self.without_grad:
            self.without_grad.add(key)
            how = "checkpoint" if is_in_checkpoint() else how
        self.ran[key] = max(self.ran.get(key, (0, False)), (_RAN.index(how), module.training))


class Unreached(Instrument):
    name = "unreached"

    def attach(self) -> None:
        self._calls = self.probe.instrument(ModuleCalls)
        # For which optimizer, after which step, and what has been seen.
        self._watched: tuple[int, int, _Calls] | None = None
        self.on_rank()

    def on_rank(self) -> None:
        if self._watched:
            self._calls.unwatch(self)
        self._looks: dict[int, _Looks] = {}
        self._watched = None
        self._next_watch, self._pause = 0, FIRST_STRIDE

    def after_update(self, step: Step) -> None:
        number, optimizer = step.number, step.optimizer_number
        if (watched := self._watched) is not None:
            if optimizer == watched[0] or number > watched[1] + MAX_WATCHED:
                self._calls.unwatch(self)
                self._watched = None
                if optimizer == watched[0]:
                    self._write(step, watched[2])
            return
        if (looks := self._looks.get(optimizer)) is None:
            if len(self._looks) > MAX_PAUSE:  # a script may make optimizers without end
                self._looks.clear()
            looks = self._looks[optimizer] = _Looks()
        if number < looks.due and looks.waiting is None:
            return
        if number >= looks.due and (marks := step.event.gradients) is not None:
            stride = min(max(STRIDE, number // STRIDE_SHARE), MAX_STRIDE)
            looks.due = number + (FIRST_STRIDE if number < 2 * FIRST_STEP else stride)
            looks.waiting = looks.waiting or (step.rows, step.held, marks)
        if looks.waiting and is_ready(looks.waiting[2]):  # from a GPU they come later
            (rows, held, marks), looks.waiting = looks.waiting, None
            looks.see(rows, held, resolve(marks))
        if looks.missing and number >= self._next_watch and not looks.missing <= looks.described:
            self._next_watch, self._pause = number + self._pause, min(2 * self._pause, MAX_PAUSE)
            self._watch(step)

    def _watch(self, step: Step) -> None:
        modules = {key for model in self._models(step, None) for key in model.not_learning("")}
        calls = _Calls(IgnoredOutputs(modules))
        if self._calls.watch(self, calls.see, after=calls.outputs.see_output):
            self._watched = step.optimizer_number, step.number, calls
            self.probe.wake(self.on_backward_roots)
        else:
            self._write(step, None)

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        if self._watched is None:
            self.probe.sleep(self.on_backward_roots)
        else:
            self._watched[2].outputs.see_loss(roots)

    def _models(self, step: Step, calls: _Calls | None) -> Iterator[_Model]:
        missing = self._looks[step.optimizer_number].missing
        for name, root in self.probe.instrument(TorchSteps).table.models().items():
            if own := {parameter for model, parameter in missing if model == name}:
                yield _Model(name, root, step.rows, own, calls)

    def _write(self, step: Step, calls: _Calls | None) -> None:
        looks = self._looks[step.optimizer_number]
        looks.described = looks.missing
        if found := [one for model in self._models(step, calls) for one in model.unreached()]:
            self.probe.emit_late(UnreachedEvent(step=step.number, modules=found))


class _Model:
    """Modules go by the prefix of their parameters' names."""

    def __init__(
        self,
        name: str,
        root: Any,
        rows: Sequence[ParameterRow],
        missing: set[str],
        calls: _Calls | None,
    ) -> None:
        self._name, self._missing, self._calls = name, missing, calls
        self._modules = dict(named_modules(root))
        self._rows = [row for row in rows if row.model == name]
        self._learning: set[str] = set()
        self._learning_matrix: set[str] = set()
        self._frozen_matrices: dict[str, int] = {}
        for row in self._rows:
            prefixes, is_matrix = prefixes_of(row.name), len(row.shape) > 1
            if not row.trainable or row.optimizer is None:
                for prefix in prefixes if is_matrix else ():
                    self._frozen_matrices[prefix] = self._frozen_matrices.get(prefix, 0) + 1
            elif row.name not in missing:
                self._learning.update(prefixes)
                self._learning_matrix.update(prefixes if is_matrix else ())

    def not_learning(self, within: str) -> set[int]:
        """The ids of the modules there that hold missing parameters, and none that learn."""
        around = {
            one for name in self._missing if name.startswith(within) for one in prefixes_of(name)
        }
        return {id(self._modules[one]) for one in (around & self._modules.keys()) - self._learning}

    def unreached(self) -> list[UnreachedModule]:
        members: dict[str, list[str]] = {}
        for row in self._rows:
            prefixes = prefixes_of(row.name)
            if row.name in self._missing and all(one in self._modules for one in prefixes):
                whole = (prefix for prefix in prefixes if prefix not in self._learning)
                members.setdefault(next(whole, prefixes[-1]), []).append(row.name)
        return [self._describe(prefix, names) for prefix, names in members.items()]

    def _describe(self, prefix: str, names: list[str]) -> UnreachedModule:
        hosts = {host for host in map(self._adapted, names) if host is not None}
        is_partial = prefix in self._learning
        around = prefix if is_partial else self._caller(prefixes_of(prefix)[-1])
        found = UnreachedModule(
            model=self._name,
            name=prefix.rstrip("."),
            parameters=names,
            partial=is_partial,
            adapter=bool(hosts),
            library=bool(prefix or is_partial) and is_from_library(self._modules[around]),
        )
        if self._calls is not None:
            how, found.training = max(
                self._how(self._caller(prefixes_of(one)[-1])) for one in names
            )
            is_bypassed = not how and any(map(self._is_passed_over, hosts))
            found.ran = "bypassed" if is_bypassed else _RAN[how]
            if found.ran == "grad" and not is_partial:
                found.ignored = self._calls.outputs.are_ignored(self.not_learning(prefix))
        return found

    def _how(self, prefix: str) -> tuple[int, bool]:
        assert self._calls is not None
        how = self._calls.ran.get(id(self._modules[prefix]), (0, True))
        return (0, True) if _RAN[how[0]] == "no_grad" and self._was_validated else how

    @cached_property
    def _was_validated(self) -> bool:
        """What learns ran without gradients too, so it says nothing that another part did."""
        learning = (id(self._modules.get(prefix)) for prefix in self._learning)
        return self._calls is not None and not self._calls.without_grad.isdisjoint(learning)

    def _caller(self, prefix: str) -> str:
        """This module, or if it is only a list or a dict of others, the nearest around it."""
        while prefix and _is_collection(self._modules[prefix]):
            prefix = prefixes_of(prefix)[-1]
        return prefix

    def _adapted(self, name: str) -> str | None:
        """The frozen layer whose trainable part this parameter is."""
        prefixes = prefixes_of(name)
        if named := _ADAPTER.search(name):
            return prefixes_of(name[: named.end()])[-1]
        host = next((one for one in reversed(prefixes) if one in self._frozen_matrices), "")
        is_layer = host and self._frozen_matrices[host] == 1 and host not in self._learning_matrix
        return host if is_layer else None

    def _is_passed_over(self, host: str) -> bool:
        """Not so one of several adapters, or a layer that is picked from a list."""
        if host in self._learning_matrix:
            return False
        return bool(self._how(host)[0] or self._how(prefixes_of(host)[-1])[0])


def _is_collection(module: Any) -> bool:
    nn = sys.modules["torch"].nn
    return isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict))
