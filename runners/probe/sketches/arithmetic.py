"""Records what sets a run's rounding error, beyond autocast and the parameters' own dtype."""

from __future__ import annotations

import re
from typing import Any

from ..instrument import Instrument, Step
from .graph import nodes
from .kernel import rounds_products

STEPS, PASSES = 4, 2  # the steps that are looked at, and the backward passes in each
MOST_NODES = 5000
# Operations whose gradient jumps, and those that hide what is inside them.
_KINKED = re.compile(
    r"(Relu|LeakyRelu|Prelu|Rrelu|Threshold|Hard|Abs|Clamp|Max|Min|Amax|Amin|AdaptiveMax|Topk|Sort"
    r"|Median|CompiledFunction|CheckpointFunction)"
)
_COMPRESSIONS = {"bf16": "bfloat16", "fp16": "float16"}


class Arithmetic(Instrument):
    name = "arithmetic"

    def attach(self) -> None:
        self._dtypes: set[str] = set()
        self._passes, self._kinks = 0, False
        self.probe.when_imported(self, "torch", self._watch_ddp)
        self.probe.when_imported(self, "torch.distributed.fsdp", self._watch_fsdp)

    def _watch_ddp(self, torch: Any) -> None:
        ddp = torch.nn.parallel.DistributedDataParallel
        self.probe.wrap(self, ddp, "register_comm_hook", after=self._hooked)

    def _hooked(self, _result: None, ddp: Any, state: Any, hook: Any) -> None:
        name = getattr(hook, "__name__", "")
        self._dtypes.update(dtype for word, dtype in _COMPRESSIONS.items() if word in name)

    def _watch_fsdp(self, fsdp: Any) -> None:
        for name in ("MixedPrecision", "MixedPrecisionPolicy"):
            if hasattr(fsdp, name):
                self.probe.wrap(self, getattr(fsdp, name), "__init__", after=self._chosen)

    def _chosen(self, _result: None, policy: Any, /, *args: Any, **kwargs: Any) -> None:
        # The dtype of the computation shows in the autograd graph; that of the sum does not.
        if policy.reduce_dtype is not None:
            self._dtypes.add(str(policy.reduce_dtype).removeprefix("torch."))

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        if self.probe.completed < STEPS and self._passes < PASSES and not self._kinks:
            self._passes += 1
            names = (type(node).__name__ for node in nodes(roots, MOST_NODES))
            self._kinks = any(map(_KINKED.match, names))

    def on_gradients(self, step: Step) -> None:
        if step.number > STEPS or step.updates:
            return
        dtypes = set(self._dtypes)
        # cuDNN's convolutions use TF32 unless told not to.
        convolves = any(row.get("module", "").startswith("Conv") for row in step.rows)
        on_cuda = any(parameter.is_cuda for parameter in step.parameters)
        if on_cuda and (convolves or rounds_products()):
            dtypes.add("tfloat32")
        step.fields["compute_dtypes"] = sorted(dtypes) or None
        # A graph that was never seen may hold anything.
        step.fields["kinks"] = self._kinks or not self._passes or None
        self._passes, self._kinks = 0, False
