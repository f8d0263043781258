"""Records whether a step drew random numbers, as dropout does, and the state after it."""

from __future__ import annotations

import ctypes
import sys
import zlib
from typing import Any

from ..instrument import Instrument, Step
from .parameters import Sketches


class Randomness(Instrument):
    name = "randomness"

    def attach(self) -> None:
        self._states: list[int] | None = None  # as the step began, or as a DataLoader left them
        self.probe.when_imported(self, "torch.utils.data.dataloader", self._watch)

    def _watch(self, module: Any) -> None:
        self.probe.wrap(self, module._BaseDataLoaderIter, "__next__", after=self._begin)

    def _begin(self, *_: Any) -> None:
        self._mark(self.probe.completed + 1)

    def _mark(self, step: int) -> None:
        due = self.probe.instrument(Sketches).is_due(step)
        self._states = generator_states() if due else None

    def on_gradients(self, step: Step) -> None:
        if self._states is not None and not step.updates:
            states = generator_states()
            moved = [now for before, now in zip(self._states, states) if now != before]
            if moved:
                step.fields["random"] = sum(moved)

    def after_update(self, step: Step) -> None:
        self._mark(step.number + 1)


def generator_states() -> list[int]:
    torch = sys.modules["torch"]
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():  # a CUDA generator's state is a seed and a counter on the host
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    states = [generator.get_state() for generator in generators]
    return [zlib.crc32(ctypes.string_at(state.data_ptr(), state.numel())) for state in states]
