"""Sketches an optimizer's state and a model's buffers, so that runs can be compared by them too."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...backends.torch_steps import TorchSteps
from ...core import Instrument, Step
from ...device.readback import then
from ...device.tensors import local
from ...events import SketchedBuffer
from ...models.naming import class_name
from ...models.pieces import Piece
from ...models.state import buffers_of, state_tensors, states_by_id
from ...sketches.kernel import joined, sketch
from .sketches import Sketches

# Adam's state is twice the model. It sums up all earlier steps, so a few readings are enough.
STATE_STEPS = frozenset({1, 3, 16, 256, 4096, 65536})
MAX_KEYS = 4
MAX_BUFFER = 1 << 20  # values; a larger one is a cache, a queue or a mask


class StateSketches(Instrument):
    name = "state_sketches"

    def attach(self) -> None:
        self._sketches = self.probe.instrument(Sketches)
        self.on_rank()

    def on_rank(self) -> None:
        self._written: list[SketchedBuffer] = []

    def after_update(self, step: Step) -> None:
        if (due := self._sketches.next_due(step.number)) > step.number:
            self.probe.sleep(self.after_update, until=due)
            return
        if step.event.weight_sketches is None:
            return
        if step.number in STATE_STEPS and (own := self._of_state(step)):
            earlier = step.event.state_sketches or {}
            step.event.state_sketches = then(partial(_merged, list(own)), earlier, *own.values())
        if not step.updates:
            self._record_buffers(step)

    def _of_state(self, step: Step) -> dict[str, Any]:
        """Packed sketches by key, of the tensors that have a value for each weight."""
        states = {
            key: dict(state_tensors(one)) for key, one in states_by_id(step.optimizer).items()
        }
        keys = dict.fromkeys(key for own in states.values() for key in own if own[key].dim())
        in_pieces = [at for at in step.held if step.rows[at].whole_shape is not None]
        whole = {at: step.parameters[at] for at in step.held if step.rows[at].whole_shape is None}

        def state(key: str, weights: Any) -> Any:
            tensor = states.get(id(weights), {}).get(key)
            return tensor if tensor is not None and tensor.shape == weights.shape else None

        def of_piece(key: str, piece: Piece) -> Any:
            return state(key, piece.held)

        return {
            key: then(
                joined,
                sketch({at: state(key, weights) for at, weights in whole.items()}),
                self._sketches.of_pieces(step, in_pieces, partial(of_piece, key)),
            )
            for key in list(keys)[:MAX_KEYS]
        }

    def _record_buffers(self, step: Step) -> None:
        trained = {step.rows[position].model for position in step.held}
        models = self.probe.instrument(TorchSteps).table.models()
        rows, tensors = [], []
        for buffer in (
            one for name in models if name in trained for one in buffers_of(models[name])
        ):
            tensor = local(buffer.tensor)
            if (
                tensor is not None
                and tensor.is_floating_point()
                and 0 < tensor.numel() <= MAX_BUFFER
            ):
                dtype = str(tensor.dtype).removeprefix("torch.")
                rows.append(
                    SketchedBuffer(
                        buffer.name, list(tensor.shape), dtype, class_name(buffer.module)
                    )
                )
                tensors.append(tensor)
        if rows:
            step.event.buffer_sketches = sketch(dict(enumerate(tensors)))
            if rows != self._written:
                step.event.sketched_buffers = self._written = rows


def _merged(keys: list[str], earlier: dict[str, str], *packed: str) -> dict[str, str] | None:
    """Each of a step's optimizers adds the state of its own parameters."""
    own = {key: earlier.get(key, "") + one for key, one in zip(keys, packed) if one}
    return {**earlier, **own} or None
