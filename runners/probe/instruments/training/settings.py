"""Records how the job is set up to optimize."""

from __future__ import annotations

from operator import is_
from typing import Any

from ...core import Instrument, Step
from ...device.readback import fetch_number, then
from ...events import SettingsEvent
from ...models.optimizers import Engine, innermost, members

_PLAIN = (bool, int, float, str, type(None))
_NOT_SETTINGS = {"params", "param_names", "lr", "initial_lr", "step"}

# Of each group: all its keys, those of its settings, and their values.
_Snapshot = list[tuple[list[str], list[str], list[Any]]]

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
        self._seen: dict[int, _Snapshot | None] = {}
        self._first: tuple[int, Any] | None = None  # the step's first optimizer, and its rate
        self._start: Any = None  # the job's count before step 1, once an optimizer shows one

    def on_baseline(self, step: Step) -> None:
        self._start = _step_count(step.optimizer)

    def on_gradients(self, step: Step) -> None:
        number = step.optimizer_number
        groups: list[dict[str, Any]] = []
        for member in members(step.optimizer):
            groups += member.param_groups
        if not _are_same(groups, self._seen.get(number)):
            self._seen[number] = _snapshot(groups)
            self._write_if_changed(step, groups)
        rates = [_number(group.get("lr")) for group in groups]
        if step.updates or len(rates) > 1:
            first = {} if not step.updates else step.event.lrs or self._only_rate()
            step.event.lrs = then(_with_rates, first, number, *rates)
        if not step.updates and rates:
            step.event.lr, self._first = rates[0], (number, rates[0])

    def _only_rate(self) -> Any:
        return then(_with_rates, {}, *self._first) if self._first else {}

    def _write_if_changed(self, step: Step, groups: list[dict[str, Any]]) -> None:
        number, settings = step.optimizer_number, list(map(_plain_settings, groups))
        if settings != self._written.get(number):
            self._written[number] = settings
            named = step.optimizer.kind if isinstance(step.optimizer, Engine) else None
            kind = named or type(innermost(step.optimizer)).__name__
            self.probe.emit_late(SettingsEvent(optimizer=number, kind=kind, groups=settings))

    def after_update(self, step: Step) -> None:
        if self._start is None and step.number <= 32 and _step_count(step.optimizer) is not None:
            self._start = 0
        if self._start is not None:
            step.event.job_step = then(int(step.number).__add__, self._start)


def _with_rates(earlier: dict[int, list[Any]], number: int, *rates: Any) -> dict[int, list[Any]]:
    return {**earlier, number: list(rates)}


def _snapshot(groups: list[dict[str, Any]]) -> _Snapshot | None:
    """None if a setting could change and remain the same object, as a list or a tensor can."""
    found = []
    for group in groups:
        keys = [key for key in group if key not in _NOT_SETTINGS]
        values = list(map(group.get, keys))
        for value in values:
            if not (isinstance(value, _PLAIN) or (type(value) is tuple and _is_short_list(value))):
                return None
        found.append((list(group), keys, values))
    return found


def _are_same(groups: list[dict[str, Any]], snapshot: _Snapshot | None) -> bool:
    """By identity, since comparing with a tensor would wait for its device."""
    if snapshot is None or len(groups) != len(snapshot):
        return False
    for group, (all_keys, keys, values) in zip(groups, snapshot):
        if list(group) != all_keys or not all(map(is_, map(group.get, keys), values)):
            return False
    return True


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
        self.probe.wake(self.after_update)

    def _local(self, *args: Any, **kwargs: Any) -> None:
        self._local_sgd = True
        self.probe.wake(self.after_update)

    def _enter(self, local_sgd: Any) -> None:
        if local_sgd.enabled:
            self._local()

    def after_update(self, step: Step) -> None:
        if self._joins or self._local_sgd:
            step.event.joins, step.event.local_sgd = self._joins or None, self._local_sgd
        else:
            self.probe.sleep(self.after_update)
