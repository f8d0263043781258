"""Takes the gradient norm from torch's clipping, which sees it before the gradients shrink."""

from __future__ import annotations

import math
from typing import Any

from ...instrument import Instrument, Step
from ...readback import fetch, then
from ...tensors import local


class Clipping(Instrument):
    name = "clipping"

    def attach(self) -> None:
        self.before_backward()
        self.probe.when_imported(self, "torch", self._hook)

    def before_backward(self) -> None:
        self._norms: list[Any] = []
        self._counted: set[int] = set()
        self._partial = False

    def _hook(self, torch: Any) -> None:
        utils, wrap = torch.nn.utils, self.probe.wrap
        # One wrapper under both names, or the function could not be pickled.
        if hasattr(utils.clip_grad, "_get_total_norm"):
            utils.get_total_norm = wrap(self, utils.clip_grad, "_get_total_norm", after=self._total)
        else:
            utils.clip_grad_norm_ = wrap(self, utils.clip_grad, "clip_grad_norm_", after=self._clip)

    def _clip(
        self, norm: Any, parameters: Any, max_norm: Any, norm_type: Any = 2, *a: Any, **k: Any
    ) -> None:
        self._count(norm, parameters, norm_type)

    def _total(self, norm: Any, tensors: Any, norm_type: Any = 2, *a: Any, **k: Any) -> None:
        # A script may also use this function on its weights.
        if isinstance(tensors, (list, tuple)) and tensors and not tensors[0].requires_grad:
            self._count(norm, tensors, norm_type)

    def take(self, norm: Any) -> None:
        """The norm over all ranks, from a framework's own clipping."""
        self._norms = [fetch(float, local(norm)) if hasattr(norm, "numel") else float(norm)]

    def _count(self, norm: Any, tensors: Any, norm_type: Any) -> None:
        """Norms of separate tensors add up; a second norm of the same ones is passed over."""
        counted = set(map(id, tensors if isinstance(tensors, (list, tuple)) else [None]))
        if norm_type != 2 or not counted.isdisjoint(self._counted):
            return
        self._counted |= counted
        self._norms.append(fetch(float, local(norm)))
        self._partial |= any(not how.is_replicate() for how in getattr(norm, "placements", ()))

    def after_update(self, step: Step) -> None:
        if self._norms:
            step.fields["grad_norm"] = then(math.hypot, *self._norms)
            step.fields["clipped"] = True
            step.fields["partial_norm"] = self._partial or None
        self.before_backward()
