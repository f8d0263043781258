"""Records what sets a run's rounding error, from which a comparison takes its tolerance."""

from __future__ import annotations

import re
from typing import Any

from ...core import Instrument, Step
from ...device.tensors import autograd_nodes
from ...sketches.portable import rounds_products

STEPS = 8
MAX_NODES = 400
_COARSEST_FIRST = ("torch.bfloat16", "torch.float16")

KINK_STEPS, KINK_PASSES = 4, 2  # the steps that are looked at, and the backward passes in each
MAX_KINK_NODES = 5000
# Operations whose gradient jumps, and those that hide what is inside them.
_KINKED = re.compile(
    r"(Relu|LeakyRelu|Prelu|Rrelu|Threshold|Hard|Abs|Clamp|Max|Min|Amax|Amin|AdaptiveMax|Topk|Sort"
    r"|Median|CompiledFunction|CheckpointFunction)"
)
_COMPRESSIONS = {"bf16": "bfloat16", "fp16": "float16"}


class Precision(Instrument):
    """The lowest precision that the first steps compute in.

    It is read off the autograd graph: a patch of `autocast` would break TorchScript, and would miss
    FSDP's mixed precision and casts made by hand.
    """

    name = "precision"

    def attach(self) -> None:
        self._seen: set[str] = set()
        self._walks = 0

    def on_rank(self) -> None:
        if self._walks > STEPS:
            self.attach()

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        self._walks += 1
        if self._walks > STEPS:
            self.probe.sleep(self.on_backward_roots)
            return
        nodes: list[Any] = [getattr(root, "grad_fn", None) for root in roots]
        visited = {None}
        while nodes and len(visited) < MAX_NODES:
            node = nodes.pop()
            if node not in visited:
                visited.add(node)
                self._seen.update(_dtypes(node))
                nodes += [following for following, _ in node.next_functions]

    def after_update(self, step: Step) -> None:
        if step.number <= STEPS:
            lowest = next((dtype for dtype in _COARSEST_FIRST if dtype in self._seen), None)
            step.event.autocast = lowest and lowest.removeprefix("torch.")
        else:
            self.probe.sleep(self.after_update)


def _dtypes(node: Any) -> list[str]:
    if hasattr(node, "_input_metadata"):
        return [str(metadata.dtype) for metadata in node._input_metadata]
    # Older torch shows no dtypes. There, a parameter that is cast before use means autocast.
    cast = type(node).__name__ == "ToCopyBackward0"
    return [_COARSEST_FIRST[0]] if cast and hasattr(node.next_functions[0][0], "variable") else []


class Rounding(Instrument):
    """Gradient compression, TF32, and operations whose gradient may jump."""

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
        if self.probe.completed < KINK_STEPS and self._passes < KINK_PASSES and not self._kinks:
            self._passes += 1
            names = (type(node).__name__ for node in autograd_nodes(roots, MAX_KINK_NODES))
            self._kinks = any(map(_KINKED.match, names))

    def on_gradients(self, step: Step) -> None:
        if step.number > KINK_STEPS:
            self.probe.sleep(self.on_backward_roots, self.on_gradients)
        if step.number > KINK_STEPS or step.updates:
            return
        dtypes = set(self._dtypes)
        # cuDNN's convolutions use TF32 unless told not to.
        convolves = any(row.module.startswith("Conv") for row in step.rows)
        on_cuda = any(parameter.is_cuda for parameter in step.parameters)
        if on_cuda and (convolves or rounds_products()):
            dtypes.add("tfloat32")
        step.event.compute_dtypes = sorted(dtypes) or ()
        # A graph that was never seen may hold anything.
        step.event.kinks = self._kinks or not self._passes or None
        self._passes, self._kinks = 0, False
