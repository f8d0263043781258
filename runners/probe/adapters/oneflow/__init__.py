"""OneFlow in eager mode. It is not torch, so this adapter records the steps by itself."""

from __future__ import annotations

import sys
from typing import Any

from ...instruments.waits.calls import Calls
from ..adapter import Adapter
from .modules import Modules
from .optimizer import Optimizer, is_nested
from .steps import Recorder


class OneFlow(Adapter):
    name = "oneflow"
    modules = ("oneflow",)

    _recorder: Recorder | None = None

    def hook(self, module: Any) -> None:
        registry, wrap = Modules(self.probe), self.probe.wrap
        registry.attach()
        recorder = self._recorder = Recorder(self.probe, registry)
        wrap(self, module.optim.Optimizer, "__init__", after=self._follow)
        wrap(self, module.autograd, "backward", recorder.before_backward, recorder.after_backward)
        wrap(self, module.nn.Module, "load_state_dict", after=recorder.restored)
        for holder in (module.nn.Module, module.optim.Optimizer):
            wrap(self, holder, "zero_grad", after=recorder.cleared)
        clip = wrap(self, module.nn.utils.clip_grad, "clip_grad_norm_", after=recorder.clipped)
        for home in ("oneflow.nn.utils", "oneflow.optim.optimizer"):
            vars(sys.modules[home])["clip_grad_norm_"] = clip
        wrap(self, module.nn.Graph, "__call__", after=self._graph_ran)
        # Importing OneFlow is what joins the other ranks.
        if module.env.get_world_size() > 1:
            recorder.take_rank()

    def on_rank(self) -> None:
        if self._recorder is not None:
            self._recorder.restart()

    def _follow(self, _: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """OneFlow gives each optimizer a `step` of its own."""
        recorder = self._recorder
        assert recorder is not None
        view = Optimizer(optimizer)
        recorder.optimizers.know(view)

        def before(*args: Any, **kwargs: Any) -> None:
            if not is_nested():
                recorder.before_step(view, any(map(callable, (*args, *kwargs.values()))))

        def after(*args: Any, **kwargs: Any) -> None:
            if not is_nested():
                recorder.after_step(view)

        self.probe.wrap(self, optimizer, "step", before, after)

    def _graph_ran(self, _: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        assert self._recorder is not None
        self.probe.instrument(Calls).finished += 1  # or a job of graphs would seem to hang
        if graph._opts:
            self._recorder.take_rank()
            self._recorder.leave_unchecked("the steps that OneFlow runs inside an nn.Graph.")
