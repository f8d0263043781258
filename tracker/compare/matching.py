"""Pairs each parameter of the candidate with the reference's: by name, content, then order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np

from tracker.compare.fitting import ALIKE, Fit, Order, fit, may_be_equal
from tracker.compare.fusion import fusions
from tracker.compare.mapping import NameMapping
from tracker.compare.pieces import Piece
from tracker.compare.precision import weight_tolerance
from tracker.compare.units import Unit, stagings, units_of

_MOST_TRIED = 4  # ways of forming stages


@dataclass(frozen=True, eq=False)
class Pair:
    reference: Unit
    candidate: Unit
    fit: Fit
    by: str

    @property
    def starts_equal(self) -> bool:
        return self.fit.hides_weights or self.fit.starts_equal

    @property
    def names(self) -> tuple[str, ...]:
        """The reference's, and the other name of a tied parameter if the candidate uses that."""
        is_alias = self.candidate.name in self.reference.parameter.aliases
        return (*self.reference.names, *[self.candidate.name] * is_alias)


@dataclass(frozen=True)
class Matching:
    pairs: list[Pair]  # in the reference's order
    only_reference: list[Unit]
    only_candidate: list[Unit]
    # Units of one name whose shapes do not agree under any layout. They are unmatched too.
    misshapen: list[tuple[Unit, Unit]]

    @property
    def is_complete(self) -> bool:
        return not (self.only_reference or self.only_candidate)

    @property
    def quality(self) -> tuple[int, int]:
        telling = {pair.reference for pair in self.pairs if not pair.reference.is_constant}
        equal = telling - {pair.reference for pair in self.pairs if not pair.starts_equal}
        # By name, since finer stages make more units of the same parameters.
        unmatched = {unit.name for unit in (*self.only_reference, *self.only_candidate)}
        held = sum(len(unit.ranks) * len(unit.names) for unit in equal)
        return held, -len(unmatched)


def match(reference: Sequence[Piece], candidate: Sequence[Piece], mapping: NameMapping) -> Matching:
    """The best matching over the ways in which each run's ranks may form stages."""
    our_options = [units_of(reference, stages) for stages in stagings(reference)]
    their_options = [units_of(candidate, stages) for stages in stagings(candidate)]
    if mapping.ranks:  # a rank that is named does not share its names with every other
        their_options = their_options[1:] or their_options
    mapping.check(our_options[0], their_options[0])
    plainest = our_options[0], their_options[0]
    options = sorted(product(our_options, their_options), key=lambda units: -_explained(*units))
    if {unit.name for unit in plainest[0]} <= {unit.name for unit in plainest[1]}:
        options.sort(key=lambda units: units != plainest)
    tried = []
    for ours, theirs in options[:_MOST_TRIED]:
        tried.append(matching := _Matcher(ours, theirs, mapping).run())
        named = all(pair.by in ("name", "mapping") for pair in matching.pairs)
        equal = all(pair.starts_equal for pair in matching.pairs)
        if matching.is_complete and (equal or (named and len(our_options) == 1)):
            break
    return max(tried, key=lambda matching: matching.quality)


def _explained(reference: list[Unit], candidate: list[Unit]) -> int:
    """How many pieces make up a whole whose norm the other run has too. It is quick to tell."""
    sides = [[unit for unit in units if not unit.is_constant] for units in (reference, candidate)]
    dtypes = {unit.parameter.dtype for units in sides for unit in units}
    tolerance, count = weight_tolerance(*dtypes), 0
    for own, other in (sides, sides[::-1]):
        norms = np.array([norm for unit in other for norm in unit.agreed_norms])
        for unit in own:
            if any((abs(norms - norm) <= tolerance * norm).any() for norm in unit.agreed_norms):
                count += len(unit.pieces)
    return count


class _Matcher:
    def __init__(self, reference: list[Unit], candidate: list[Unit], mapping: NameMapping) -> None:
        self._ours, self._theirs, self._mapping = reference, candidate, mapping
        self._places = {unit: place for place, unit in enumerate(reference)}
        self._named: dict[str, list[Unit]] = {}
        for unit in reference:
            for name in {unit.name, *unit.parameter.aliases, *unit.parameter.tied}:
                self._named.setdefault(name, []).append(unit)
        self._pairs: dict[Unit, Pair] = {}  # by the candidate's unit
        self._taken: set[Unit] = set()
        self._mixed: set[str] = set()  # the candidate's modules with values in another order

    def run(self) -> Matching:
        # Constants come last: they learn from their neighbours what they are.
        ordered = sorted(self._theirs, key=lambda unit: unit.is_constant)
        for unit in ordered:
            if self._mapping.target(unit) is not None:
                self._by_name(unit)
        if {self._namesake(unit) for unit in ordered} >= set(self._ours):
            self._each(ordered, self._by_name)
        self._each(ordered, self._by_content)
        self._each(sorted(ordered, key=lambda unit: -unit.name.count(".")), self._as_fused)
        self._split_up()
        renamed = self._renamed_blocks()
        self._each([unit for unit in ordered if unit.block not in renamed], self._by_name)
        for _, block in groupby(self._theirs, lambda unit: unit.block):
            self._by_order(list(block))
        self._each(ordered, self._by_name)
        return self._result()

    def _each(self, units: list[Unit], attempt: Callable[[Unit], None]) -> None:
        for unit in units:
            if unit not in self._pairs and self._mapping.target(unit) is None:
                attempt(unit)

    def _fit(self, ours: Unit, theirs: Unit) -> Fit | None:
        order = Order.SAME
        if theirs.module in self._mixed:
            order = Order.MIXED
        elif theirs.is_constant and (self._mixed or self._may_interleave(ours, theirs)):
            order = Order.MAYBE_MIXED
        return fit(ours, theirs, order)

    def _may_interleave(self, ours: Unit, theirs: Unit) -> bool:
        """Its shards may, unless the other gradients differ too, which is reason enough."""
        if ours.parameter.shape == theirs.parameter.shape:
            return False
        return all(pair.fit.misfit < ALIKE / 5 for pair in self._pairs.values())

    def _pair(self, ours: Unit, theirs: Unit, found: Fit, by: str) -> None:
        by = "name" if by != "mapping" and ours is self._namesake(theirs) else by
        pair = Pair(ours, theirs, found, by)
        self._pairs.update(dict.fromkeys(theirs.parts or [theirs], pair))
        self._taken.update(ours.parts or [ours])
        if found.is_mixed:
            self._mixed.add(theirs.module)

    def _namesake(self, unit: Unit) -> Unit | None:
        name = self._mapping.target(unit) or unit.name
        known = (self._named[own] for own in (name, *unit.parameter.tied) if own in self._named)
        found = next(known, [])
        for narrower in (
            [ours for ours in found if ours.name == name],
            [ours for ours in found if ours.parameter.model == unit.parameter.model],
            [ours for ours in found if ours.block == unit.block],
        ):
            found = [ours for ours in found if ours in narrower] or found
        return found[0] if len(found) == 1 else None

    def _by_name(self, unit: Unit) -> None:
        ours = self._namesake(unit)
        if ours is not None and (found := self._fit(ours, unit)):
            self._pair(ours, unit, found, "mapping" if self._mapping.target(unit) else "name")

    def _by_content(self, unit: Unit) -> None:
        """Among equal weights, as in layers that began as copies, the gradients choose."""
        namesake = self._namesake(unit)
        options = []
        for ours in sorted(
            self._ours, key=lambda ours: (ours is not namesake, ours in self._taken)
        ):
            if ours.is_constant != unit.is_constant or not may_be_equal(ours, unit):
                continue
            # A sum and a norm are too little to tell constants apart by.
            found = fit(ours, unit, rearranged=not unit.is_constant)
            if found is None or not found.starts_equal:
                continue
            alike = ours.learns and unit.learns and found.misfit < ALIKE
            if alike or not unit.is_constant:
                options.append((found.misfit if alike else ALIKE, ours in self._taken, ours, found))
            if alike and ours not in self._taken and found.misfit < ALIKE / 1000:
                break
        if options:
            _, _, ours, found = min(options, key=lambda option: (round(option[0], 3), option[1]))
            self._pair(ours, unit, found, "content")

    def _as_fused(self, unit: Unit) -> None:
        # What an optimizer holds outside any module is a second copy of the model's parameters.
        loose = self._untaken() if unit.parameter.module else [u for u in self._ours if u.learns]
        for ours in fusions(unit, loose):
            if (found := self._fit(ours, unit)) and self._is_fusion(ours, found):
                return self._pair(ours, unit, found, "content")
        return None

    def _split_up(self) -> None:
        for ours in sorted(self._untaken(), key=lambda ours: ours.is_constant):
            for theirs in fusions(ours, self._unpaired()):
                if (found := self._fit(ours, theirs)) and self._is_fusion(theirs, found):
                    self._pair(ours, theirs, found, "content")
                    break

    def _is_fusion(self, fused: Unit, found: Fit) -> bool:
        """Constants are taken as fused only beside weights that were."""
        sides = (side for pair in self._pairs.values() for side in (pair.reference, pair.candidate))
        modules = [part.module for part in fused.parts]
        beside = any([part.module for part in side.parts] == modules for side in sides)
        return found.starts_equal and (beside or not fused.is_constant)

    def _renamed_blocks(self) -> set[tuple[int, str]]:
        renamed = {unit.block for unit, pair in self._pairs.items() if pair.by == "content"}
        owners: dict[Unit | None, tuple[int, str]] = {}
        for unit in self._theirs:
            namesake = self._namesake(unit)
            if namesake is not None and owners.setdefault(namesake, unit.block) != unit.block:
                renamed.add(unit.block)
        return renamed

    def _by_order(self, block: list[Unit]) -> None:
        """Fill the gaps between parameters that are matched with those that lie between theirs."""
        for index, unit in enumerate(block):
            if unit in self._pairs or self._mapping.target(unit) is not None:
                continue
            before, after = (next(self._anchors(side), None) for side in _sides(block, index))
            start = before[1] + 1 if before else after[1] - after[0] if after else 0
            stop = after[1] if after and after[1] > start else len(self._ours)
            gap = self._ours[max(start, 0) : stop]
            free = [ours for ours in gap if ours not in self._taken]
            # A copy on another stage is paired a second time, if it stands just where it should.
            again = gap[:1] if unit.is_constant and (before or after) else []
            for ours in (*sorted(free, key=lambda ours: ours.leaf != unit.leaf), *again):
                if found := self._fit(ours, unit):
                    self._pair(ours, unit, found, "order")
                    break

    def _anchors(self, units: list[Unit]) -> Iterator[tuple[int, int]]:
        """How far off each matched unit is, and its place in the reference."""
        for far, unit in enumerate(units, 1):
            if unit in self._pairs:
                yield far, self._place(self._pairs[unit])

    def _place(self, pair: Pair) -> int:
        return self._places[(pair.reference.parts or [pair.reference])[0]]

    def _untaken(self) -> list[Unit]:
        return [unit for unit in self._ours if unit not in self._taken]

    def _unpaired(self) -> list[Unit]:
        return [unit for unit in self._theirs if unit not in self._pairs]

    def _result(self) -> Matching:
        untaken, unpaired = self._untaken(), self._unpaired()
        namesakes = ((self._namesake(unit), unit) for unit in unpaired)
        misshapen = [(ours, theirs) for ours, theirs in namesakes if ours and ours in untaken]
        pairs = sorted(dict.fromkeys(self._pairs.values()), key=self._place)
        return Matching(pairs, untaken, unpaired, misshapen)


def _sides(units: list[Unit], index: int) -> tuple[list[Unit], list[Unit]]:
    return units[:index][::-1], units[index + 1 :]
