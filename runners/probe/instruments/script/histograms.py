"""Logs histograms of the gradients and weights of the models that `tracker.watch` was given."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Callable, Optional

from ...core import Instrument
from ...device.readback import OMITTED, then
from ...device.tensors import local
from ...events import MediaEvent
from .metrics import Metrics

# Where a run's values go now, and its step; None once the run has finished.
Destination = Callable[[], Optional[tuple[Metrics, int]]]

SHARD = " (shard)"  # ends the key of a tensor of which the rank has only a part
_SHARDED_BY = ("_is_flat_param", "_fsdp_flattened", "tensor_model_parallel")


@dataclass
class _Watch:
    model: weakref.ref[Any]
    destination: Destination
    kinds: tuple[str, ...]  # `gradients`, `parameters` or both
    every: int
    number: int
    passes: int = 0


class Histograms(Instrument):
    """They are taken as a backward pass ends, so the model carries no hook."""

    name = "histograms"

    def attach(self) -> None:
        self._watches: list[_Watch] = []
        self.probe.set_idle(self, True)

    def watch(
        self,
        models: list[Any],
        destination: Destination,
        kinds: tuple[str, ...],
        every: int,
        first_number: int | None,
    ) -> None:
        self.unwatch(models, destination)
        if first_number is None:
            own = (one.number for one in self._watches if one.destination == destination)
            first_number = max(own, default=-1) + 1
        for number, model in enumerate(models, first_number):
            self._watches.append(_Watch(weakref.ref(model), destination, kinds, every, number))
        self.probe.set_idle(self, not self._watches)

    def unwatch(self, models: list[Any] | None, destination: Destination | None = None) -> None:
        """None stands for all."""

        def ends(watch: _Watch) -> bool:
            is_meant = models is None or any(watch.model() is model for model in models)
            is_over = watch.model() is None or watch.destination() is None
            return is_over or (is_meant and destination in (None, watch.destination))

        self._watches = [watch for watch in self._watches if not ends(watch)]
        self.probe.set_idle(self, not self._watches)

    def after_backward(self) -> None:
        for watch in self._watches:
            watch.passes += 1
            if watch.passes % watch.every == 0:
                model, destination = watch.model(), watch.destination()
                if model is not None and destination is not None:
                    _log(_tensors(model, watch), *destination, self.probe.completed)


def _tensors(model: Any, watch: _Watch) -> Iterator[tuple[str, Any]]:
    """By W&B's keys."""
    prefix = f"graph_{watch.number}" if watch.number > 0 else ""
    for name, parameter in model.named_parameters():
        is_shard = any(getattr(parameter, mark, False) for mark in _SHARDED_BY)
        for kind in watch.kinds:
            tensor = parameter.grad if kind == "gradients" else parameter
            placements, values = getattr(tensor, "placements", ()), local(tensor)
            if values is None or any(how.is_partial() for how in placements):
                continue
            if values.is_sparse and not values.is_cpu:  # making it dense would wait for the GPU
                continue
            if values.is_floating_point() and values.numel():
                is_part = is_shard or not all(how.is_replicate() for how in placements)
                yield f"{kind}/{prefix}{name}{SHARD if is_part else ''}", values.to_dense()


def _log(tensors: Iterator[tuple[str, Any]], metrics: Metrics, step: int, done: int) -> None:
    from ...device.histogram import histogram  # few jobs need it

    for key, tensor in tensors:
        if metrics.keys.admits(key):
            found = histogram(tensor)
            event = MediaEvent(step=step, train_step=done, key=key, kind="histogram")
            event.edges = then(lambda own: own.edges if own else OMITTED, found)
            event.counts = then(lambda own: own and own.counts, found)
            metrics.emit_late(event)
