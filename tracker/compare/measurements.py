"""Everything that is measured about two runs, before anything is concluded."""

import math
from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from tracker.compare.distances import ComparedParam, Losses, compare_parameters
from tracker.compare.matching import Matching, NameMapping, match
from tracker.compare.outputs import OutputDistances, compare_outputs
from tracker.compare.parameters import FullParam
from tracker.compare.recording import Precision, Recording
from tracker.compare.result import Distance, Quantity
from tracker.compare.samples import same_samples
from tracker.compare.shards import shards_of
from tracker.compare.sketch import Flags, Floats
from tracker.compare.tolerances import (
    DistanceTable,
    Tolerances,
    gradient_tolerances,
    moment_tolerances,
    relative_distances,
    update_tolerances,
)
from tracker.errors import UsageError

# Others, such as `foreach` and `fused`, choose an implementation and not a result.
_SETTINGS = (
    *("lr", "weight_decay", "momentum", "dampening", "nesterov", "betas", "eps", "alpha"),
    *("amsgrad", "maximize", "decoupled_weight_decay", "ns_steps"),
)
_WHOLE = 0.1  # how near a moment's norm is to its gradient's, if it starts as that


class Measurements:
    """Arrays go by position in `params` and in `steps`. Such a position in `steps` is `at`."""

    def __init__(
        self,
        reference: Recording,
        candidate: Recording,
        mapping: NameMapping,
        calibration: Recording | None,
        precision: Precision,
    ) -> None:
        self.reference, self.candidate, self.calibration = reference, candidate, calibration
        self.precision, self.start = precision, candidate.start
        self.steps = sorted(reference.sketched_steps & candidate.sketched_steps)
        self.states = sorted(reference.state_keys & candidate.state_keys)
        self.matching = Matching()
        if self.steps[:1] == [self.start]:
            self._shards = shards_of(reference, self.steps, self.states)
            theirs = shards_of(candidate, self.steps, self.states)
            self.matching = match(self._shards, theirs, mapping)
        self.losses = Losses.of(reference, candidate, self.matching.pairs)
        self.params = compare_parameters(self.matching.pairs, self.steps, 1, self.states)
        self.gradient_scale = 1.0
        # With SGD, N times the gradients at an N-th of the rate is the same training.
        scale = _lr_ratio(reference, candidate)
        if self.trained and len(self.steps) > 1 and not same_setting(scale, 1):
            seen = np.median([param.gradients.ratio(1) for param in self.trained])
            if abs(seen * scale - 1) < min(self.precision.tolerance, abs(seen - 1) / 5):
                self.gradient_scale = scale
                self.params = compare_parameters(
                    self.matching.pairs, self.steps, scale, self.states
                )

    @property
    def sides(self) -> dict[str, Recording]:
        return {"reference": self.reference, "candidate": self.candidate}

    @property
    def trained(self) -> list[ComparedParam]:
        return [param for param in self.params if param.pair.reference.has_grad]

    def same_data(self, step: int) -> bool | None:
        return same_samples(self.reference, self.candidate, step)

    @cached_property
    def tolerances(self) -> Tolerances:
        return gradient_tolerances(self.params, self.steps, self.precision, self.losses, self.noise)

    @cached_property
    def _changes(self) -> tuple[Flags, Flags]:
        """By parameter and step, whether any setting differs, and whether the rate does."""
        steps = range(len(self.steps))
        changed = [[self.changed_settings(param, at) for at in steps] for param in self.params]
        rates = [["lr" in own for own in row] for row in changed]
        return np.array([list(map(bool, row)) for row in changed]), np.array(rates)

    @cached_property
    def updates(self) -> DistanceTable:
        kinds = self.reference.optimizer_classes | self.candidate.optimizer_classes
        return update_tolerances(
            self.params, self.tolerances, self.precision, kinds, *self._changes
        )

    @cached_property
    def moment_tables(self) -> dict[str, DistanceTable]:
        """By key. Other settings, or another convention, are judged by the updates alone."""
        tables = {}
        for key in self.states:
            table = tables[key] = moment_tolerances(
                self.params, key, self.tolerances, self.precision
            )
            table.tolerances[np.logical_or.accumulate(self._changes[0], 1)] = np.nan
            if self._has_other_convention:
                table.tolerances[:] = np.nan
        return tables

    @cached_property
    def _has_other_convention(self) -> bool:
        """Only one optimizer's moment starts as the gradient itself, and not as a share of it."""
        for key, at in product(self.states, self.judged[:1]):
            ours = np.array(
                [p.moments[key].sizes[at] / p.gradients.sizes[at] for p in self.trained]
            )
            theirs = ours * [p.moments[key].ratio(at) for p in self.trained]
            is_whole = [(abs(shares - 1) < _WHOLE).sum() for shares in (ours, theirs)]
            if abs(is_whole[0] - is_whole[1]) > np.isfinite(theirs).sum() / 2:
                return True
        return False

    @cached_property
    def moments(self) -> DistanceTable:
        """Of each parameter at each step, the moment that is nearest to its tolerance."""
        tables = [np.array(astuple(table)) for table in self.moment_tables.values()]
        stacked = np.array(tables or [np.full((3, len(self.params), len(self.steps)), np.nan)])
        used = np.nan_to_num(stacked[:, 0] / stacked[:, 1], nan=-1) - np.isnan(stacked[:, 0])
        return DistanceTable(*np.take_along_axis(stacked, used.argmax(0)[None, None], 0)[0])

    def differing_moments(self, param: ComparedParam, at: int) -> list[str]:
        where, tables = (self.params.index(param), at), self.moment_tables
        return [
            key for key in tables if tables[key].distances[where] > tables[key].tolerances[where]
        ]

    def table(self, quantity: Quantity) -> DistanceTable:
        if quantity is Quantity.GRADIENTS:
            return self.tolerances.gradients
        return self.updates if quantity is Quantity.UPDATES else self.moments

    def changed_settings(self, param: ComparedParam, at: int) -> dict[str, tuple[Any, Any]]:
        if self.gradient_scale != 1:
            return {}
        changed, step = {}, self.steps[at]
        for ours in _group_settings(self.reference, param.pair.reference, step)[:1]:
            for theirs in _group_settings(self.candidate, param.pair.candidate, step):
                for key in _SETTINGS:
                    matters = key != "decoupled_weight_decay" or ours.get("weight_decay")
                    if matters and not same_setting(ours.get(key), theirs.get(key)):
                        changed[key] = (ours[key], theirs[key])
        return changed

    @cached_property
    def noise(self) -> Floats:
        """By step, how far the second reference's gradients are from the first's."""
        if self.calibration is None:
            return np.zeros(len(self.steps))
        matching = Matching()
        if self.calibration.sketched_steps >= {self.start, self.start + 1}:
            theirs = shards_of(self.calibration, self.steps, self.states)
            matching = match(self._shards, theirs, NameMapping({}))
        elif self.start:
            return np.zeros(len(self.steps))
        equal = self.start or all(pair.starts_equal for pair in matching.pairs)
        if not (matching.pairs and equal) or matching.unmatched:
            raise UsageError(
                f"{self.calibration.name} cannot calibrate the comparison: it must train the "
                f"model of {self.reference.name} from the same initial weights."
            )
        params = compare_parameters(matching.pairs, self.steps)
        distances, _ = relative_distances(params, [p.gradients for p in params], self.precision)
        return np.maximum.accumulate(np.nan_to_num(np.fmax.reduce(distances), posinf=0))

    @cached_property
    def scalers_differ_at(self) -> int | None:
        """The first step that one run's gradient scaler skipped and the other's did not."""
        ours, theirs = self.reference, self.candidate
        steps = (n for n in ours.curve_steps if n <= theirs.steps)
        return next((n for n in steps if ours.skipped(n) != theirs.skipped(n)), None)

    @cached_property
    def judged(self) -> list[int]:
        """The indices of the steps whose gradients can be compared with a tolerance."""
        table = self.tolerances.gradients
        usable = (~np.isnan(table.distances + table.tolerances)).sum(0)
        return [
            at
            for at, step in enumerate(self.steps)
            if at and usable[at] and step < (self.scalers_differ_at or step + 1)
            if not self.reference.skipped(step)
        ]

    def furthest_before(self, step: int) -> float:
        """The largest distance of a gradient at an earlier step."""
        earlier = self.tolerances.gradients.distances[:, np.array(self.steps) < step]
        return float(np.nan_to_num(earlier, posinf=0).max(initial=0))

    def outputs(self, step: int, training: bool, tolerance: float) -> OutputDistances | None:
        runs = self.reference, self.candidate
        gaps = compare_outputs(runs, self.matching.pairs, step, training, tolerance)
        if gaps is None or not training or step - 1 not in self.steps:
            return gaps
        at = self.steps.index(step - 1)
        apart = [p for p in self.params if p.weights.worst[at] > tolerance * p.weights.sizes[at]]
        return replace(gaps, drifted=frozenset(p.pair.names[0].rpartition(".")[0] for p in apart))

    def distances(self, through: int) -> Iterator[Distance]:
        """Steps after `through` are shown, but not judged."""
        if not self.params:
            return
        judged = {at for at in self.judged if self.steps[at] <= through}
        tables = {one: self.table(one) for one in Quantity if one is not Quantity.WEIGHTS}
        for row, param in enumerate(self.params):
            if not (self.start or (start := param.pair.alignment).hides_weights):
                distance = max(start.start_distances)
                yield Distance(param.label, 0, Quantity.WEIGHTS, distance, start.tolerance)
            for quantity, table in tables.items():
                for at in np.flatnonzero(~np.isnan(table.distances[row])):
                    limit = float(table.tolerances[row, at])
                    tolerance = limit if at in judged and not np.isnan(limit) else None
                    distance = float(table.distances[row, at])
                    yield Distance(param.label, self.steps[at], quantity, distance, tolerance)


def _group_settings(run: Recording, param: FullParam, step: int) -> list[dict[str, Any]]:
    """Those of the parameter's group at a sketched step, on each rank that updates it."""
    found = []
    for rank in sorted(param.updating_ranks):
        record, key = run.ranks[rank].sketched.get(step), (param.row.model, param.row.name)
        if record is None or key not in record.table.positions:
            continue
        row = record.table.common.parameters[record.table.positions[key]]
        if row.optimizer is None or row.group is None or row.optimizer not in record.optimizers:
            continue
        if row.group < len(groups := record.settings.get(row.optimizer, [])):
            rates = record.rates(row.optimizer) or [record.event.lr]
            found.append(groups[row.group] | {"lr": rates[min(row.group, len(rates) - 1)]})
    return found


def same_setting(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-5) or (math.isnan(ours) and math.isnan(theirs))
    return ours is None or theirs is None or bool(ours == theirs)


def _lr_ratio(reference: Recording, candidate: Recording) -> float:
    """The candidate's learning rate over the reference's, if both use SGD; otherwise 1."""
    if reference.optimizer_classes | candidate.optimizer_classes == {"SGD"}:
        for step in reference.curve_steps[:8]:
            ours, theirs = reference.learning_rates(step), candidate.learning_rates(step)
            if ours and theirs and ours[0] and theirs[0]:
                return theirs[0] / ours[0]
    return 1.0
