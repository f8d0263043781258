"""Records the use of torch's algorithms under which replicas are meant to drift."""

from __future__ import annotations

from typing import Any

from ...instrument import Instrument, Step

_ALGORITHMS = "torch.distributed.algorithms"
_LOCAL_SGD = {
    f"{_ALGORITHMS}.model_averaging.averagers": "ModelAverager",
    f"{_ALGORITHMS}.ddp_comm_hooks.post_localSGD_hook": "PostLocalSGDState",
}


class Intentions(Instrument):
    name = "intentions"

    def attach(self) -> None:
        self._fields: dict[str, Any] = {}
        when_imported, wrap = self.probe.when_imported, self.probe.wrap
        when_imported(
            self, f"{_ALGORITHMS}.join", lambda m: wrap(self, m.Join, "__exit__", self._joined)
        )
        for module, name in _LOCAL_SGD.items():
            when_imported(
                self, module, lambda m, n=name: wrap(self, getattr(m, n), "__init__", self._local)
            )

    def _joined(self, *args: Any, **kwargs: Any) -> None:
        self._fields["joins"] = self._fields.get("joins", 0) + 1

    def _local(self, *args: Any, **kwargs: Any) -> None:
        self._fields["local_sgd"] = True

    def after_update(self, step: Step) -> None:
        step.fields.update(self._fields)
