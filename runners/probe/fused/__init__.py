"""Triton kernels that read all of a GPU's tensors in one launch, for checksums and sketches.

This file decides whether a device may use them. Only `kernels` imports Triton.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from ..guard import is_from_signal_handler
from ..instrument import Instrument, Step
from ..log import warn
from ..variables import KERNEL
from . import verdicts

LOOK_S = 1.0
# The proof's process takes some hundreds of megabytes of the job's GPU, for some seconds.
ROOM_BYTES, ROOM_SHARE = 2 << 30, 0.1


class Choice:
    """The kernels on one GPU of this process, or why there are none."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._proof: verdicts.Proof | None = None  # while there is no verdict
        self._next_look, self._was_started = 0.0, False
        self.missing: str | None = None
        setting = os.environ.get(KERNEL)
        if setting == "torch":
            self.missing = f"{KERNEL} is torch"
        elif os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
            self.missing = "TRITON_INTERPRET is set"  # the host would read a device's addresses
        elif not verdicts.triton_source():
            self.missing = "Triton is not installed"
        elif setting != "triton":
            self._proof = verdicts.Proof(device)
            self.missing = "it had yet to be proved on this GPU"
            self._look()

    def pursue(self) -> None:
        """Start the proof, or take its verdict."""
        if self._proof is None or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + LOOK_S
        self._look()
        if self._proof is None:
            return
        if self._proof.has_started():
            self._was_started = True
        elif self._was_started:
            self._give_up("its proof on this GPU ended without a verdict")
        else:
            free, total = sys.modules["torch"].cuda.mem_get_info(self._device)
            if free < max(ROOM_BYTES, ROOM_SHARE * total):
                self._give_up("the GPU has no room for its proof; run `tracker doctor --gpu` once")
            elif not self._proof.start():
                self._give_up("the cache folder, which keeps its proof, cannot be written")

    def _look(self) -> None:
        if self._proof is not None and (verdict := self._proof.verdict()) is not None:
            self._proof, self.missing = None, verdict.problem

    def _give_up(self, why: str) -> None:
        self._proof, self.missing = None, why

    def run(self, function: str, tensors: Mapping[int, Any], *args: Any) -> tuple[list[int], Any]:
        """The positions that a function of `launches` has taken, and its result for them."""
        if self.missing is None:
            try:
                from . import launches

                found: tuple[list[int], Any]
                found = getattr(launches, function)(self._device, tensors, *args)
                return found
            except Exception as error:  # Triton's errors share no base class
                if is_from_signal_handler(error):
                    raise
                self._give_up(f"it failed with {verdicts.headline(error)}")
                warn(f"the Triton kernel is not used: {self.missing}. The job goes on.")
        return [], None


_choices: dict[Any, Choice] = {}


def choice_on(device: Any) -> Choice:
    return _choices.get(device) or _choices.setdefault(device, Choice(device))


class Proofs(Instrument):
    name = "kernel_proof"

    def after_update(self, step: Step) -> None:
        if step.number > 1:  # the job has taken the memory for its optimizer's state by now
            for choice in list(_choices.values()):
                choice.pursue()
