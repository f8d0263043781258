"""Takes the norm from torch's clipping, which sees it before the gradients shrink."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ...core import Instrument, Step
from ...device.readback import fetch_number, then
from ...device.tensors import gradient_version
from ...hooks.like_importlib_bootstrap import with_argument_listed

MAX_REPEATS = 8  # of a clipping in one step


@dataclass
class Clip:
    """Some gradients were scaled down to a joint norm."""

    parameters: list[int]  # the ids of those that had one
    norm: Any  # before that; may be `Late`
    max_norm: float
    is_partial: bool  # `norm` is of this rank's shards only
    version: tuple[int, ...]  # of the first gradient, afterwards
    step: int | None = None  # that applied any of them


def clip_factor(norm: float, max_norm: float) -> float:
    """What torch, DeepSpeed and Megatron multiply the gradients by."""
    return min(max_norm / (abs(norm) + 1e-6), 1.0)


class Clipping(Instrument):
    name = "clipping"

    def attach(self) -> None:
        # By their first parameter: those since the last backward pass began, and earlier ones.
        self._clips: dict[int, deque[Clip]] = {}
        self._before_pass: dict[int, deque[Clip]] = {}
        self._forget_norms()
        self.probe.when_imported(self, "torch", self._hook)

    def _forget_norms(self) -> None:
        self._norms: list[Any] = []
        self._counted: set[int] = set()
        self._partial = False

    def before_backward(self) -> None:
        self._forget_norms()
        while self._clips:
            first, clips = self._clips.popitem()
            if clips[-1].step is None:  # the pass may be for another model
                self._before_pass[first] = clips

    def _hook(self, torch: Any) -> None:
        utils, wrap = torch.nn.utils, self.probe.wrap
        # One wrapper under both names, or the function could not be pickled.
        if hasattr(utils.clip_grad, "_get_total_norm"):
            utils.get_total_norm = wrap(self, utils.clip_grad, "_get_total_norm", after=self._total)
            utils.clip_grads_with_norm_ = self._wrap("_clip_grads_with_norm_", self._scaled)
        else:
            utils.clip_grad_norm_ = self._wrap("clip_grad_norm_", self._clip)

    def _wrap(self, name: str, after: Any) -> Any:
        home = sys.modules["torch"].nn.utils.clip_grad
        listing = with_argument_listed(
            self.probe.wrap(self, home, name, after=after), 0, "parameters"
        )
        self.probe.never_compile(listing)
        setattr(home, name, listing)
        return listing

    def _clip(
        self, norm: Any, parameters: Any, max_norm: Any, norm_type: Any = 2, *a: Any, **k: Any
    ) -> None:
        self._count(norm, parameters, norm_type)
        self._scaled(None, parameters, max_norm, norm)

    def _total(self, norm: Any, tensors: Any, norm_type: Any = 2, *a: Any, **k: Any) -> None:
        # A script may also use this function on its weights.
        if isinstance(tensors, (list, tuple)) and tensors and not tensors[0].requires_grad:
            self._count(norm, tensors, norm_type)

    def _scaled(
        self, _: None, parameters: Any, max_norm: Any, total_norm: Any, *a: Any, **k: Any
    ) -> None:
        self.note([parameters] if hasattr(parameters, "grad") else parameters, max_norm, total_norm)

    def take(self, norm: Any) -> None:
        """The norm over all ranks, from a framework's own clipping."""
        self._norms = [fetch_number(norm)]

    def note(self, parameters: Iterable[Any], max_norm: Any, norm: Any) -> None:
        """The gradients of these have been scaled by the `clip_factor`."""
        clipped = [parameter for parameter in parameters if parameter.grad is not None]
        # Reading a limit that is on a GPU would wait for it.
        if not clipped or not getattr(max_norm, "is_cpu", True):
            return
        if (is_partial := _is_partial(norm)) and not _is_of_own_shards(norm, clipped):
            return
        ids, version = list(map(id, clipped)), gradient_version(clipped[0].grad)
        self._before_pass.pop(ids[0], None)
        clip = Clip(ids, fetch_number(norm), float(max_norm), is_partial, version)
        self._clips.setdefault(ids[0], deque(maxlen=MAX_REPEATS)).append(clip)

    def clips(self, step: Step) -> list[Clip]:
        """Those that the step's gradients have been through."""
        if self._before_pass:
            for parameter in step.parameters:
                earlier = self._before_pass.get(id(parameter))
                if earlier and earlier[-1].version == gradient_version(parameter.grad):
                    self._clips[id(parameter)] = earlier
            self._before_pass = {}
        clips = [c for own in self._clips.values() for c in own if c.step in (None, step.number)]
        for clip in clips:
            clip.step = step.number
        return clips

    def _count(self, norm: Any, tensors: Any, norm_type: Any) -> None:
        """Norms of separate tensors add up; a second norm of the same ones is passed over."""
        counted = set(map(id, tensors if isinstance(tensors, (list, tuple)) else [None]))
        if norm_type != 2 or not counted.isdisjoint(self._counted):
            return
        self._counted |= counted
        self._norms.append(fetch_number(norm))
        self._partial |= _is_partial(norm)

    def after_update(self, step: Step) -> None:
        if self._norms:
            step.event.grad_norm = then(math.hypot, *self._norms)
            step.event.clipped = True
            step.event.partial_norm = self._partial
        self._forget_norms()


def _is_partial(norm: Any) -> bool:
    return any(not how.is_replicate() for how in getattr(norm, "placements", ()))


def _is_of_own_shards(norm: Any, parameters: Sequence[Any]) -> bool:
    """Whether a partial norm is the L2 norm of just what this rank holds of the gradients."""
    placements = {getattr(parameter.grad, "placements", ()) for parameter in parameters}
    sharded = [getattr(how, "norm_type", None) == 2 for how in norm.placements]
    return all([hasattr(how, "dim") for how in own] == sharded for own in placements)
