"""Sketches each parameter's weights and gradients, so that runs can be compared."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Iterable
from typing import Any

from ...core import Instrument, Step
from ...device.readback import then
from ...device.tensors import local
from ...sketches.kernel import joined, sketch

STEPS = "TRACKER_SKETCH_STEPS"
FIRST_STEPS = 5
# Where sketches take milliseconds, a longer start places a late fault at its very step.
FIRST_STEPS_OF_SMALL_MODELS = 32
SMALL_MODEL = 4_000_000  # values on this rank


class Sketches(Instrument):
    name = "sketches"

    _values = 0  # on this rank
    _asked, _due = (-1, 0), False
    _known: frozenset[tuple[Any, ...]] = frozenset()

    def is_due(self, step: int) -> bool:
        if self._asked != (step, self._values):  # several instruments ask at every step
            self._asked, self._due = (step, self._values), is_sketched(step, self._values)
        return self._due

    def read_baseline(self, step: Step) -> None:
        self._known = frozenset()
        step.event.weight_sketches = _weights(step, self._newcomers(step))

    def read_gradients(self, step: Step) -> None:
        if not self.is_due(step.number):
            return
        earlier = set(self._newcomers(step))
        if step.number > 1 and not step.updates:
            # No optimizer here updates these. The script does, once the step is over: it gathers
            # the shards of other ranks, or copies from master weights.
            earlier.update(
                position
                for position, row in enumerate(step.rows)
                if row.trainable and row.optimizer is None
            )
        event = step.event
        if earlier:
            event.prior_sketches = _appended(event.prior_sketches, _weights(step, sorted(earlier)))
        if step.gradients is None:
            return
        gradients = {position: step.gradients[position] for position in step.held}
        own = sketch({at: local(one) for at, one in gradients.items()}, step.gradient_scale)
        event.gradient_sketches = _appended(event.gradient_sketches, own)
        if absent := [at for at, gradient in gradients.items() if gradient is None]:
            event.no_gradients = [*event.no_gradients, *absent]
        if partial := [at for at, gradient in gradients.items() if _is_partial(gradient)]:
            event.partial_gradients = [*event.partial_gradients, *partial]

    def after_update(self, step: Step) -> None:
        if self.is_due(step.number):
            own = _weights(step, step.held)
            step.event.weight_sketches = _appended(step.event.weight_sketches, own)

    def _newcomers(self, step: Step) -> list[int]:
        """The positions of parameters that have not been sketched yet."""
        names = [(row.model, row.name) for row in step.rows]
        new = [position for position, name in enumerate(names) if name not in self._known]
        if new:
            self._known = frozenset(names)
            tensors = map(local, step.parameters)
            self._values = sum(tensor.numel() for tensor in tensors if tensor is not None)
        return new


def _weights(step: Step, positions: Iterable[int]) -> Any:
    return sketch({position: local(step.parameters[position]) for position in positions})


def _is_partial(gradient: Any) -> bool:
    return any(placement.is_partial() for placement in getattr(gradient, "placements", ()))


def _appended(earlier: Any, packed: Any) -> Any:
    """Each of a step's optimizers adds the sketches of its own parameters."""
    return then(joined, earlier or "", packed)


def is_sketched(step: int, values: int = 0) -> bool:
    """The first steps, then the powers of two. So all ranks and runs agree, without talking."""
    if step & (step - 1) == 0:
        return True
    asked = os.environ.get(STEPS, "")
    if asked.isdecimal():
        return step <= int(asked)
    return step <= (FIRST_STEPS_OF_SMALL_MODELS if values <= SMALL_MODEL else FIRST_STEPS)


class Randomness(Instrument):
    """Whether a sketched step drew random numbers, as dropout does, and the state after it."""

    name = "randomness"
    _states: list[int] | None = None  # as the step began, or as a DataLoader left them

    def on_batch(self, batch: Any, iterator: Any) -> None:
        self._mark(self.probe.completed + 1)

    def _mark(self, step: int) -> None:
        due = self.probe.instrument(Sketches).is_due(step)
        self._states = generator_states() if due else None

    def on_gradients(self, step: Step) -> None:
        if self._states is not None and not step.updates:
            states = generator_states()
            moved = [now for before, now in zip(self._states, states) if now != before]
            if moved:
                step.event.random = sum(moved)

    def after_update(self, step: Step) -> None:
        self._mark(step.number + 1)


def generator_states() -> list[int]:
    import ctypes

    torch = sys.modules["torch"]
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():  # a CUDA generator's state is a seed and a counter on the host
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    states = [generator.get_state() for generator in generators]
    return [zlib.crc32(ctypes.string_at(state.data_ptr(), state.numel())) for state in states]
