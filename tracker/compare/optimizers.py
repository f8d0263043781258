"""What the two runs' optimizers were told to do."""

import math
from typing import Any

from tracker.compare.matching import Pair
from tracker.compare.recording import Recording
from tracker.compare.units import Unit

# Others, such as `foreach` and `fused`, choose an implementation and not a result.
_SETTINGS = (
    *("lr", "weight_decay", "momentum", "dampening", "nesterov", "betas", "eps", "alpha"),
    *("amsgrad", "maximize", "decoupled_weight_decay"),
)


def kinds(run: Recording) -> set[str]:
    return {kind for rank in run.ranks.values() for kind in rank.optimizers.values()}


def settings_of(run: Recording, unit: Unit, step: int) -> list[dict[str, Any]]:
    """Those of the parameter's group at a sketched step, on each rank that updates it."""
    found = []
    for rank in sorted(unit.ranks):
        record, key = run.ranks[rank].sketched.get(step), (unit.parameter.model, unit.name)
        if record is None or key not in record.table.positions:
            continue
        row = record.table.parameters[record.table.positions[key]]
        groups = record.settings.get(-1 if row.optimizer is None else row.optimizer, [])
        if row.optimizer in record.optimizers and row.group is not None and row.group < len(groups):
            rates = record.event.get("lrs", {}).get(str(row.optimizer)) or [record.event.get("lr")]
            found.append(groups[row.group] | {"lr": rates[min(row.group, len(rates) - 1)]})
    return found


def changed_settings(
    reference: Recording, candidate: Recording, pair: Pair, step: int
) -> dict[str, tuple[Any, Any]]:
    changed = {}
    for ours in settings_of(reference, pair.reference, step)[:1]:
        for theirs in settings_of(candidate, pair.candidate, step):
            for key in _SETTINGS:
                matters = key != "decoupled_weight_decay" or ours.get("weight_decay")
                if matters and not is_same(ours.get(key), theirs.get(key)):
                    changed[key] = (ours[key], theirs[key])
    return changed


def is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-5)
    return ours is None or theirs is None or bool(ours == theirs)


def rate_ratio(reference: Recording, candidate: Recording) -> float:
    """The candidate's learning rate over the reference's, if both use SGD; otherwise 1."""
    if kinds(reference) | kinds(candidate) == {"SGD"}:
        for step in reference.curve_steps[:8]:
            ours, theirs = reference.curve("lr", step), candidate.curve("lr", step)
            if ours and theirs and ours[0] and theirs[0]:
                return theirs[0] / ours[0]
    return 1.0
