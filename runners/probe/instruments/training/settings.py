"""Records how the job is set up to optimize."""

from __future__ import annotations

from typing import Any

from ...core import Instrument, Step
from ...device.readback import fetch_number, then
from ...events import SettingsEvent
from ...models.optimizers import Engine, innermost, members

_PLAIN = (bool, int, float, str, type(None))
_NOT_SETTINGS = {"params", "param_names", "lr", "initial_lr", "step"}

_ALGORITHMS = "torch.distributed.algorithms"
_LOCAL_SGD = {
    f"{_ALGORITHMS}.model_averaging.averagers": "ModelAverager",
    f"{_ALGORITHMS}.ddp_comm_hooks.post_localSGD_hook": "PostLocalSGDState",
}


class Settings(Instrument):
    """Each optimizer's learning rates and other settings, and the job's own step count."""

    name = "settings"
    backends = ("torch", "oneflow")

    def attach(self) -> None:
        self.on_rank()

    def on_rank(self) -> None:
        self._written: dict[int, list[dict[str, Any]]] = {}
        self._only_rate: Any = {}
        self._start: Any = None  # the job's count before step 1, once an optimizer shows one

    def on_baseline(self, step: Step) -> None:
        self._start = _step_count(step.optimizer)

    def on_gradients(self, step: Step) -> None:
        number = step.optimizer_number
        groups = [group for member in members(step.optimizer) for group in member.param_groups]
        settings = [_plain_settings(group) for group in groups]
        if settings != self._written.get(number):
            self._written[number] = settings
            named = step.optimizer.kind if isinstance(step.optimizer, Engine) else None
            kind = named or type(innermost(step.optimizer)).__name__
            self.probe.emit_late(SettingsEvent(optimizer=number, kind=kind, groups=settings))
        rates = [_number(group.get("lr")) for group in groups]
        if step.updates or len(rates) > 1:
            first = {} if not step.updates else step.event.lrs or self._only_rate
            step.event.lrs = then(lambda old, *new: {**old, number: list(new)}, first, *rates)
        if not step.updates and rates:
            step.event.lr = rates[0]
            self._only_rate = then(lambda rate: {number: [rate]}, rates[0])

    def after_update(self, step: Step) -> None:
        if self._start is None and step.number <= 32 and _step_count(step.optimizer) is not None:
            self._start = 0
        if self._start is not None:
            step.event.job_step = then(int(step.number).__add__, self._start)


def _plain_settings(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: list(value) if type(value) in (tuple, list) else value
        for key, value in group.items()
        if key not in _NOT_SETTINGS
        and isinstance(key, str)
        and (isinstance(value, _PLAIN) or _is_short_list(value))
    }


def _is_short_list(value: Any) -> bool:
    is_short = type(value) in (tuple, list) and len(value) <= 8
    return is_short and all(isinstance(item, _PLAIN) for item in value)


def _number(value: Any, kind: type = float) -> Any:
    return fetch_number(value, kind) if hasattr(value, "__float__") else None


def _step_count(optimizer: Any) -> Any:
    state = next(iter(members(optimizer)[0].state.values()), None)
    return _number(state.get("step"), int) if isinstance(state, dict) else None


class IntendedDivergence(Instrument):
    """The use of algorithms under which replicas are meant to diverge."""

    name = "intentions"

    def attach(self) -> None:
        self._joins, self._local_sgd = 0, False
        when_imported, wrap = self.probe.when_imported, self.probe.wrap
        when_imported(
            self, f"{_ALGORITHMS}.join", lambda m: wrap(self, m.Join, "__exit__", self._joined)
        )
        for module, name in _LOCAL_SGD.items():
            when_imported(
                self, module, lambda m, n=name: wrap(self, getattr(m, n), "__init__", self._local)
            )
        when_imported(
            self, "accelerate.local_sgd", lambda m: wrap(self, m.LocalSGD, "__enter__", self._enter)
        )

    def _joined(self, *args: Any, **kwargs: Any) -> None:
        self._joins += 1

    def _local(self, *args: Any, **kwargs: Any) -> None:
        self._local_sgd = True

    def _enter(self, local_sgd: Any) -> None:
        self._local_sgd |= bool(local_sgd.enabled)

    def after_update(self, step: Step) -> None:
        if self._joins or self._local_sgd:
            step.event.joins, step.event.local_sgd = self._joins or None, self._local_sgd
