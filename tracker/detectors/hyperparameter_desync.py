"""Ranks that hold replicas or shards of one parameter must update it with the same settings."""

import math
from collections.abc import Hashable
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.majority import outliers, ranks_by_value
from tracker.analysis.state import AlignedStep
from tracker.analysis.steps import Step
from tracker.detectors.base import FindingKind, TopologyDetector

HYPERPARAMETER_DESYNC = FindingKind(
    "hyperparameter_desync",
    meaning="Ranks update the same parameters with different learning rates or optimizer settings.",
    remedy="Step the scheduler on every rank, and build the optimizer the same way on all.",
    causes=("stale_checkpoint", "inexact_resume"),
)

# Settings that change the update. A group may also carry names and counters of the script's own.
_SETTINGS = (
    *("weight_decay", "momentum", "betas", "eps", "dampening", "nesterov", "amsgrad", "maximize"),
    *("alpha", "rho", "centered", "lr_decay", "momentum_decay", "decoupled_weight_decay"),
)
_Holder = tuple[int, int, int]  # rank, optimizer, group


class HyperparameterDesync(TopologyDetector):
    KINDS = (HYPERPARAMETER_DESYNC,)
    _sharing: tuple[int, dict[tuple[_Holder, ...], list[str]]] = (-1, {})  # by topology version

    def see_step(self, step: AlignedStep) -> None:
        if self.found or not step.number or not self.topology.replicas_should_match:
            return
        first, *others = step.ranks.values()
        if all(_agree(first, other) for other in others):
            return
        for holders, names in self._holders().items():
            settings = {r: _settings(step.ranks[r], o, g) for r, o, g in holders if r in step.ranks}
            stepped = {rank: own for rank, own in settings.items() if own}
            for key in ("lr", *_SETTINGS):
                values = {rank: _hashable(own[key]) for rank, own in stepped.items() if key in own}
                if len(set(values.values())) > 1:
                    self.found.append(_finding(step.number, key, values, names))
                    return

    def _holders(self) -> dict[tuple[_Holder, ...], list[str]]:
        """The optimizer groups that update the same parameters, with those parameters' names."""
        topology, tensors = self.topology, self.topology.tensors
        if self._sharing[0] != topology.version:
            sets = [group.tensors for group in topology.groups.values() if group.basis.is_certain]
            for tensor, parameter in tensors.items():
                for axis in parameter.mesh:
                    if axis.ranks[0] == tensors.ranks[tensor]:
                        found = (tensors.find(rank, parameter) for rank in axis.ranks)
                        sets.append(tuple(other for other in found if other is not None))
            sharing: dict[tuple[_Holder, ...], list[str]] = {}
            for members in sorted(sets, key=len, reverse=True):
                held = ((tensors.ranks[tensor], tensors[tensor]) for tensor in members)
                holders = tuple(
                    (r, p.optimizer, p.group or 0) for r, p in held if p.optimizer is not None
                )
                sharing.setdefault(holders, []).append(tensors[members[0]].name)
            self._sharing = topology.version, sharing
        return self._sharing[1]


def _agree(one: Step, other: Step) -> bool:
    a, b = one.event, other.event
    return a.lr == b.lr and a.lrs == b.lrs and one.settings == other.settings


def _settings(step: Step, optimizer: int, group: int) -> dict[str, Any]:
    rates, settings = step.rates(optimizer), step.settings.get(optimizer, [])
    if optimizer not in step.optimizers or group >= min(len(rates), len(settings)):
        return {}
    return settings[group] | {"lr": rates[group]}


def _hashable(value: Any) -> Hashable:
    if isinstance(value, float) and math.isnan(value):
        return "NaN"  # which, unlike the float, equals itself
    return tuple(value) if isinstance(value, list) else value


def _finding(step: int, key: str, values: dict[int, Hashable], names: list[str]) -> Finding:
    def spelled(value: Hashable) -> str:
        short = f"{value:.6g}" if isinstance(value, float) else str(value)
        alike = sum(isinstance(other, float) and f"{other:.6g}" == short for other in found)
        return repr(value) if alike > 1 else short

    found = ranks_by_value(values)
    shown = [f"{spelled(value)} on {phrases.ranks(ranks)}" for value, ranks in found.items()]
    setting = "learning rate" if key == "lr" else f"optimizer's {key}"
    return Finding(
        kind=HYPERPARAMETER_DESYNC.name,
        severity=Severity.ERROR,
        summary=f"The {setting} differs between ranks from step {phrases.step(step)} on: "
        f"{phrases.listed(shown)}.",
        advice="Step the scheduler on every rank, and give it only values that are reduced over "
        "the ranks."
        if key == "lr" and step > 1
        else "Create and restore the optimizer with the same settings on every rank.",
        step=step,
        ranks=outliers(values),
        parameters=tuple(dict.fromkeys(names)),
        evidence={"setting": key, "values": [[spelled(v), ranks] for v, ranks in found.items()]},
    )
