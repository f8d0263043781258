"""Sketches each parameter's weights and gradients, so that runs can be compared."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Iterable
from typing import Any, Callable

from ...core import Instrument, Step
from ...device.readback import then
from ...models.optimizers import Engine, parameters_of
from ...models.pieces import Piece
from ...sketches.kernel import joined
from ...sketches.ranges import Range, sketch_ranges
from .pieces import Pieces

STEPS = "TRACKER_SKETCH_STEPS"
FIRST_STEPS = 5
# Where sketches take milliseconds, a longer start places a late fault at its very step.
FIRST_STEPS_OF_SMALL_MODELS = 32
SMALL_MODEL = 4_000_000  # values on this rank


class Sketches(Instrument):
    name = "sketches"
    backends = ("torch", "oneflow")

    _values = 0  # on this rank
    _next = 0, 0, 0  # a step, the values at the time, and the first sketched step from it on
    _rows: Any = None  # that `_known` is of
    _known: frozenset[tuple[Any, ...]] = frozenset()
    _awaits_pieces = False  # of the gradients, which an engine shows one optimizer at a time

    def is_due(self, step: int) -> bool:
        return self.next_due(step) == step

    def next_due(self, step: int) -> int:
        """The first sketched step from this one on."""
        first, values, due = self._next
        if not first <= step <= due or values != self._values:
            due = step if is_sketched(step, self._values) else 1 << step.bit_length()
            self._next = step, self._values, due
        return due

    def read_baseline(self, step: Step) -> None:
        self._known, self._rows = frozenset(), None
        step.event.weight_sketches = self._weights(step, self._newcomers(step))

    def read_gradients(self, step: Step) -> None:
        self._awaits_pieces = False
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
            prior = self._weights(step, sorted(earlier))
            event.prior_sketches = _appended(event.prior_sketches, prior)
        if step.gradients is None:
            self._awaits_pieces = True
            return
        gradients = {position: step.gradients[position] for position in step.held}
        whole = dict(gradients)
        sliced = [at for at in step.flat if at in whole and step.rows[at].whole_shape is not None]
        for position in sliced:
            del whole[position]
        own = self.of_pieces(step, sliced, lambda piece: piece.held.grad, step.gradient_scale)
        own = _appended(own, step.backend.sketch(whole, step.gradient_scale))
        event.gradient_sketches = _appended(event.gradient_sketches, own)
        if absent := [at for at, gradient in gradients.items() if gradient is None]:
            event.no_gradients = [*event.no_gradients, *absent]
        if not step.plain and (
            partial := [at for at, one in gradients.items() if _is_partial(one)]
        ):
            event.partial_gradients = [*event.partial_gradients, *partial]

    def before_inner_step(self, step: Step, optimizer: Any, options: dict[str, Any]) -> None:
        if not self._awaits_pieces or not (positions := _in_pieces(step, step.held)):
            return
        engine: Engine = step.optimizer
        stepping = set(map(id, parameters_of(optimizer)))

        def gradient(piece: Piece) -> Any:
            return engine.gradient_of(piece.held) if id(piece.held) in stepping else None

        scale = getattr(optimizer, "grad_scale", engine.gradient_scale(options))
        own = self.of_pieces(step, positions, gradient, scale)
        step.event.gradient_sketches = _appended(step.event.gradient_sketches, own)

    def after_update(self, step: Step) -> None:
        if self.is_due(step.number):
            own = self._weights(step, step.held)
            step.event.weight_sketches = _appended(step.event.weight_sketches, own)
        else:
            hooks = self.read_gradients, self.before_inner_step, self.after_update
            self.probe.sleep(*hooks, until=self.next_due(step.number))

    def of_pieces(
        self, step: Step, positions: list[int], read: Callable[[Piece], Any], divisor: Any = None
    ) -> Any:
        """Packed sketches for rows that have a `whole_shape`.

        `read` gives a tensor that is laid out as a piece's `held` is, or None.
        """
        pieces = self.probe.instrument(Pieces).of(step) if positions else {}
        ranges = (
            Range(position, step.rows[position].whole_shape or (), piece.start, values)
            for position in positions
            for piece in pieces.get(position, ())
            if (values := piece.within(read(piece))) is not None
        )
        return sketch_ranges(ranges, divisor)

    def _weights(self, step: Step, positions: list[int]) -> Any:
        whole = (at for at in positions if step.rows[at].whole_shape is None)
        own = step.backend.sketch({position: step.parameters[position] for position in whole})
        return _appended(own, self.of_pieces(step, _in_pieces(step, positions), Piece.buffer))

    def _newcomers(self, step: Step) -> list[int]:
        """The positions of parameters that have not been sketched yet."""
        if step.rows is self._rows:
            return []
        self._rows = step.rows
        # An engine's pieces are declared when it first steps, which may be after the baseline.
        names = [(row.model, row.name, row.whole_shape is None) for row in step.rows]
        new = [position for position, name in enumerate(names) if name not in self._known]
        if new:
            self._known = frozenset(names)
            tensors = step.parameters if step.plain else map(step.backend.local, step.parameters)
            self._values = sum(tensor.numel() for tensor in tensors if tensor is not None)
        return new


def _in_pieces(step: Step, positions: Iterable[int]) -> list[int]:
    return [position for position in positions if step.rows[position].whole_shape is not None]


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
        due = self.probe.instrument(Sketches).next_due(step)
        self._states = generator_states() if due == step else None
        self.probe.sleep(self.on_batch, self.on_gradients, self.after_update, until=due - 1)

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
