"""What a comparison of OneFlow's runs must allow for: low precision, kinks and random numbers."""

from __future__ import annotations

import os
import re
import zlib
from typing import Any

from ..core import Instrument, Step
from ..device.tensors import autograd_nodes
from ..instruments.training.precision import KINK_PASSES, KINK_STEPS, MAX_KINK_NODES
from ..instruments.training.sketches import Sketches

# Operations whose gradient jumps, as OneFlow names their nodes.
_KINKED = re.compile(r"relu|hard|abs|cl(ip|amp)|threshold|(?<!soft)(max|min)|top_?k|sort|median")
_TF32, _OFF = "ONEFLOW_EP_CUDA_ENABLE_TF32_EXECUTION", ("0", "false", "off", "no", "n")


class OneFlowRounding(Instrument):
    name = "oneflow"

    def follow(self, flow: Any) -> None:
        self._flow, self._passes, self._kinks = flow, 0, False
        self._autocast: str | None = None
        self._state: int | None = None  # of the generator, as the step began
        self.probe.wrap_plain(self, flow.autocast, "__enter__", self._casting)

    def _casting(self, autocast: Any) -> None:
        if autocast.enabled and self._autocast != "bfloat16":
            self._autocast = str(autocast.fast_dtype).removeprefix("oneflow.")

    def see_pass(self, roots: list[Any]) -> None:
        if self.probe.completed < KINK_STEPS and self._passes < KINK_PASSES and not self._kinks:
            self._passes += 1
            names = (node.name().lower() for node in autograd_nodes(roots, MAX_KINK_NODES))
            self._kinks = any(map(_KINKED.search, names))

    def on_gradients(self, step: Step) -> None:
        if step.updates:
            return
        event = step.event
        if self._state is not None and (state := self._generator_state()) != self._state:
            event.random = state
        if step.number <= KINK_STEPS:
            event.autocast, event.kinks = self._autocast, self._kinks or not self._passes or None
            device, _ = step.backend.devices(step.parameters)
            if (device or "").startswith("cuda") and os.environ.get(_TF32, "").lower() not in _OFF:
                event.compute_dtypes = ["tfloat32"]
            self._passes, self._kinks = 0, False

    def after_update(self, step: Step) -> None:
        is_due = self.probe.instrument(Sketches).is_due(step.number + 1)
        self._state = self._generator_state() if is_due else None

    def _generator_state(self) -> int:
        return zlib.crc32(self._flow.default_generator.get_state().numpy().tobytes())
