"""Runs a job whose values come late, as from a GPU: `late.py seconds|passes JOB ARGUMENTS`.

A value arrives after 0.3 seconds, or after the next forward pass.
"""

import runpy
import sys
import time

import torch

from tracker.runners.probe.checksums import portable  # noqa: F401 (its `fetch` is replaced too)
from tracker.runners.probe.device import readback

unit, *sys.argv = sys.argv[1:]
if unit == "seconds":
    clock, delay = time.monotonic, 0.3
else:
    passes = []
    clock, delay = passes.__len__, 0
    torch.nn.modules.module.register_module_forward_hook(lambda *_: passes.append(None))


class Delayed(readback.Late):
    def ready(self):
        return clock() > self.due


def fetch(convert, *tensors):
    late = Delayed(convert, [tensor.detach().clone() for tensor in tensors])
    late.due = clock() + delay
    return late


original = readback.fetch
for name, module in list(sys.modules.items()):
    if name.startswith("tracker.") and vars(module).get("fetch") is original:
        module.fetch = fetch
runpy.run_path(sys.argv[0], run_name="__main__")
if unit == "passes":  # no further one comes
    Delayed.ready = lambda _: True
