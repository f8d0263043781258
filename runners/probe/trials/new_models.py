"""Tells a model that starts from scratch, as in each trial, from training that goes on."""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

from ..models.naming import find_models
from ..models.optimizers import parameters_of

Stack = tuple[tuple[str, int], ...]  # files and lines, innermost first

_PROBE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = f"{os.sep}torch{os.sep}"
_MAX_COLLECTIONS = 3  # in a trial
_COARSE_CLOCK = 5  # Linux stamps files by it


@dataclass
class NewModel:
    """A model whose parameters no optimizer has updated yet."""

    time: float
    made_at: Stack  # its optimizer; empty where that is not known
    stepped_at: Stack
    shapes: list[tuple[str, tuple[int, ...]]]
    settings: str  # the optimizer's
    saved_at: float | None  # the checkpoint that its weights come from
    is_copy: bool  # they come from memory, so they may be trained ones
    is_shared: bool  # with other processes
    modules: list[weakref.ref[Any]]
    untrained_peers: list[weakref.ref[Any]]  # models of the same shapes
    optimizer: weakref.ref[Any]
    thread: weakref.ref[threading.Thread]

    def repeats(self, other: NewModel) -> bool:
        """Whether the same code has come round again."""
        is_alike = self.shapes == other.shapes and self.made_at[:1] == other.made_at[:1]
        is_same_place = bool(self.made_at) and self.made_at == other.made_at
        is_same_code = self.stepped_at == other.stepped_at or is_same_place
        return is_same_code or (is_alike and not self.is_copy)

    def resumes(self, began: float, saved_at: float | None, settings: str) -> bool:
        """Whether it loads what was saved since a trial `began`, whose last new model is given too.

        One checkpoint that is taken up again with other settings is the base of a sweep.
        """
        if self.saved_at is None or self.saved_at < began:
            return False
        return self.saved_at != saved_at or self.settings == settings


class ModelHistory:
    """What one process has trained, and what it has built or loaded since its last update."""

    def __init__(self) -> None:
        self._trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.next_trial()
        self.clear()

    def next_trial(self) -> None:
        self.first: NewModel | None = None  # of this trial
        self._last: NewModel | None = None
        self._within: set[Stack] = set()  # places whose copies are a part of this trial
        self._collections = 0

    def clear(self) -> None:
        self.has_built = False
        self._made: dict[int, tuple[weakref.ref[Any], Stack]] = {}
        # By module: the time of the checkpoint that filled it, or None for a state in memory.
        self._filled: dict[int, tuple[weakref.ref[Any], float | None]] = {}
        self._copies: dict[int, weakref.ref[Any]] = {}
        self._saved_at: float | None = None
        self._is_used = False  # a module has taken that checkpoint

    @property
    def waiting(self) -> Any:
        """The latest optimizer that has been made and has not stepped."""
        alive = (reference() for reference, _ in reversed(list(self._made.values())))
        return next((one for one in alive if one is not None), None)

    @property
    def is_repeating(self) -> bool:
        """Whether an optimizer has been made where this trial's first was, for a new model."""
        places = (made_at for _, made_at in list(self._made.values()))
        return self.has_built and self.first is not None and self.first.made_at in places

    def made(self, optimizer: Any) -> None:
        self._made[id(optimizer)] = weakref.ref(optimizer), _stack()

    def built(self, module: Any) -> None:
        self.has_built = True

    def loaded(self, path: str) -> float:
        """When the checkpoint was saved."""
        self._saved_at, self._is_used = _saved_at(path, unknown=time.time()), False
        return self._saved_at

    def filled(self, module: Any) -> None:
        self._filled[id(module)], self._is_used = (weakref.ref(module), self._saved_at), True

    def copied(self, module: Any) -> None:
        self._copies[id(module)] = weakref.ref(module)

    def is_known(self, optimizer: Any) -> bool:
        return id(optimizer) in self._stepped

    def see(self, optimizer: Any, modules: list[Any]) -> NewModel | None:
        """An optimizer is about to step for the first time. None if its model is no new one."""
        self._stepped[id(optimizer)] = optimizer
        parameters = parameters_of(optimizer)
        held = set(map(id, parameters))
        models = [model for model in find_models(modules, held) if not held.isdisjoint(model.ids)]
        slots = [slot for model in models for slot in model.slots]
        is_new = bool(slots) and not any(id(slot.module) in self._trained for slot in slots)
        self._trained.update({id(s.module): s.module for s in slots if id(s.parameter) in held})
        if not is_new:
            return None
        made, made_at = self._made.get(id(optimizer), (lambda: None, ()))
        saved_at, is_copy = self._origin([model.root for model in models])
        groups = optimizer.param_groups
        plain = [(k, v) for g in groups for k, v in g.items() if isinstance(v, (int, float))]
        return NewModel(
            time=time.clock_gettime(_COARSE_CLOCK) if sys.platform == "linux" else time.time(),
            made_at=made_at if made() is optimizer else (),
            stepped_at=_stack(),
            shapes=[(slot.name, _shape(slot.parameter)) for slot in slots],
            settings=f"{type(optimizer).__name__} {plain}",
            saved_at=saved_at,
            is_copy=is_copy,
            is_shared=any(map(_is_shared, parameters)),
            modules=[weakref.ref(slot.module) for slot in slots],
            untrained_peers=[
                weakref.ref(one) for one in modules if self._is_untrained_peer(one, models[0].root)
            ],
            optimizer=weakref.ref(optimizer),
            thread=weakref.ref(threading.current_thread()),
        )

    def _is_untrained_peer(self, module: Any, root: Any) -> bool:
        if module is root or type(module) is not type(root):
            return False
        if any(id(part) in self._trained for part in module.modules()):
            return False
        return list(map(_shape, module.parameters())) == list(map(_shape, root.parameters()))

    def _origin(self, roots: list[Any]) -> tuple[float | None, bool]:
        parts = [part for root in roots for part in root.modules()]
        for part in parts:  # transformers reads its files where no hook sees it
            if isinstance(path := vars(part).get("name_or_path"), str) and path:
                return max(_saved_at(path, unknown=0.0), self._saved_at or 0.0), False
        filled = {key: at for key, (module, at) in self._filled.items() if module() is not None}
        times = [at for part in parts if (at := filled.get(id(part))) is not None]
        if times or (self._saved_at is not None and not self._is_used):
            return max(times, default=self._saved_at), False
        # A constructor may copy one layer to make the others, so inner copies do not count.
        outermost = [part for root in roots for part in (root, *root._modules.values())]
        is_copy = any(self._copies.get(id(part), bool)() is part for part in outermost)
        return None, is_copy or any(id(part) in filled for part in parts)

    def is_next_trial(self, model: NewModel, optimizer: Any, is_alone: bool) -> bool:
        """Ranks must come to the same answer, so only a process that `is_alone` asks what lives."""
        first, last = self.first, self._last
        if first is None or last is None or model.stepped_at in self._within:
            return False
        # One that was made before the last update has waited for its turn, as in a GAN.
        is_plain = isinstance(optimizer, sys.modules["torch"].optim.Optimizer)
        if not (model.made_at if is_plain else self.has_built or self._made):
            return False
        if model.resumes(first.time, last.saved_at, last.settings):
            return False
        thread = first.thread()
        if thread is not None and thread is not model.thread() and thread.is_alive():
            return False
        # A peer that outlives the first model may be a server that hands out its weights by hand.
        is_alike = is_alone and model.saved_at is None and model.shapes == first.shapes
        is_served = is_alike and not self._are_gone(first.untrained_peers)
        model.is_copy |= is_served
        if model.is_copy:  # the clients of federated averaging have the same settings
            is_like_first = model.repeats(first) and (first.is_copy or is_served)
            if is_like_first and model.settings != first.settings:
                return True
            self._within.add(model.stepped_at)
            return False
        if model.repeats(first) or first.time <= (model.saved_at or 0) == last.saved_at:
            return True
        # The first model may yet go on, as after a linear probe, or be this one's teacher.
        needed = [first.optimizer] if model.repeats(last) else first.modules
        return is_alone and self._are_gone(needed)

    def _are_gone(self, references: list[weakref.ref[Any]]) -> bool:
        is_any_left = any(reference() is not None for reference in references)
        if is_any_left and gc.isenabled() and self._collections < _MAX_COLLECTIONS:
            self._collections += 1
            gc.collect()  # making the first optimizer leaves its callers' frames in a cycle
        return all(reference() is None for reference in references)

    def add(self, model: NewModel) -> None:
        self.first, self._last = self.first or model, model


def _stack() -> Stack:
    frame: Any = sys._getframe()
    found = []
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_PROBE) and _TORCH not in file:
            found.append((file, frame.f_lineno))
        frame = frame.f_back
    return tuple(found)


def _saved_at(path: str, unknown: float) -> float:
    try:
        return os.stat(path).st_mtime
    except (OSError, ValueError):
        return unknown


def _shape(parameter: Any) -> tuple[int, ...]:
    is_lazy = isinstance(parameter, sys.modules["torch"].nn.UninitializedParameter)
    return () if is_lazy else tuple(parameter.shape)


def _is_shared(parameter: Any) -> bool:
    """On a GPU every tensor says that it is."""
    is_plain = type(parameter) is sys.modules["torch"].nn.Parameter and not parameter.is_sparse
    return is_plain and parameter.is_cpu and parameter.is_shared()
