"""Ranks that hold copies or shards of one parameter must update it by the same rule."""

from collections.abc import Hashable, Iterator
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Step
from tracker.analysis.topology.inference import Topology
from tracker.detectors.base import TopologyDetector
from tracker.detectors.training.majority import camps, outvoted

# Settings that change the update. A group may also carry names and counters of the script's own.
_SETTINGS = (
    *("weight_decay", "momentum", "betas", "eps", "dampening", "nesterov", "amsgrad", "maximize"),
    *("alpha", "rho", "centered", "lr_decay", "momentum_decay", "decoupled_weight_decay"),
)
_Holder = tuple[int, int, int]  # rank, optimizer, group


class HyperparameterDesync(TopologyDetector):
    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._found: Finding | None = None
        self._sharing: tuple[int, dict[tuple[_Holder, ...], list[str]]] = (-1, {})

    def see_step(self, step: AlignedStep) -> None:
        if self._found or not step.number or not self.topology.intentions.copies_agree:
            return
        first, *others = step.ranks.values()
        if all(_agree(first, other) for other in others):
            return
        for holders, names in self._holders().items():
            rules = {r: _rule(step.ranks[r], o, g) for r, o, g in holders if r in step.ranks}
            stepped = {rank: rule for rank, rule in rules.items() if rule}
            for key in ("lr", *_SETTINGS):
                values = {
                    rank: _hashable(rule[key]) for rank, rule in stepped.items() if key in rule
                }
                if len(set(values.values())) > 1:
                    self._found = _finding(step.number, key, values, names)
                    return

    def _holders(self) -> dict[tuple[_Holder, ...], list[str]]:
        """The optimizer groups that update the same parameters, with those parameters' names."""
        topology, slots = self.topology, self.topology.slots
        if self._sharing[0] != topology.version:
            sets = [bond.slots for bond in topology.bonds.values() if bond.is_certain]
            for slot, parameter in slots.items():
                for axis in parameter.mesh:
                    if axis.ranks[0] == slots.ranks[slot]:
                        found = (slots.find(rank, parameter) for rank in axis.ranks)
                        sets.append(tuple(other for other in found if other is not None))
            sharing: dict[tuple[_Holder, ...], list[str]] = {}
            for members in sorted(sets, key=len, reverse=True):
                held = ((slots.ranks[slot], slots[slot]) for slot in members)
                holders = tuple(
                    (r, p.optimizer, p.group or 0) for r, p in held if p.optimizer is not None
                )
                sharing.setdefault(holders, []).append(slots[members[0]].name)
            self._sharing = topology.version, sharing
        return self._sharing[1]

    def findings(self, now: float) -> Iterator[Finding]:
        if self._found is not None:
            yield self._found


def _agree(one: Step, other: Step) -> bool:
    same_rates = all(one.event.get(key) == other.event.get(key) for key in ("lr", "lrs"))
    return same_rates and one.settings == other.settings


def _rule(step: Step, optimizer: int, group: int) -> dict[str, Any]:
    rates, settings = step.rates(optimizer), step.settings.get(optimizer, [])
    if optimizer not in step.optimizers or group >= min(len(rates), len(settings)):
        return {}
    return settings[group] | {"lr": rates[group]}


def _hashable(value: Any) -> Hashable:
    return tuple(value) if isinstance(value, list) else value


def _finding(step: int, key: str, values: dict[int, Hashable], names: list[str]) -> Finding:
    def spelled(value: Hashable) -> str:
        short = f"{value:.6g}" if isinstance(value, float) else str(value)
        alike = sum(isinstance(other, float) and f"{other:.6g}" == short for other in found)
        return repr(value) if alike > 1 else short

    found = camps(values)
    told = [f"{spelled(value)} on {phrases.ranks(ranks)}" for value, ranks in found.items()]
    setting = "learning rate" if key == "lr" else f"optimizer's {key}"
    return Finding(
        kind=Kind.HYPERPARAMETER_DESYNC,
        severity=Severity.ERROR,
        summary=f"The {setting} differs from step {phrases.step(step)} on: {phrases.listed(told)}.",
        advice="Step the scheduler on every rank, and give it only values that are reduced over "
        "the ranks."
        if key == "lr" and step > 1
        else "Make and restore the optimizer with the same settings on every rank.",
        step=step,
        ranks=outvoted(values),
        parameters=tuple(dict.fromkeys(names)),
        evidence={"setting": key, "values": [[spelled(v), ranks] for v, ranks in found.items()]},
    )
