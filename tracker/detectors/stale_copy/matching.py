"""Finds the trained parameters that each parameter of a copy stands for, by value and by name."""

import math
from collections import Counter, defaultdict

import numpy as np

from tracker.detectors.stale_copy.history import CopyHistory
from tracker.detectors.stale_copy.trained import Snapshot, TrainedWeights, whole_shape

CAST_TOLERANCE = 2.0**-9  # of a norm
MAX_FUSED = 3  # as in query, key and value
_WRAPPED = {"base_layer", "base_model", "modules_to_save", "default"}  # by PEFT, and by vLLM


def _path(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPED)


class Matching:
    def __init__(self, copy: CopyHistory, trained: TrainedWeights) -> None:
        assert copy.start is not None
        self._copy, self._rows = copy, copy.description.rows
        self._parameters = parameters = trained.parameters
        own = f"{copy.description.within}."
        self._free = {n for n, one in enumerate(parameters) if not one.name.startswith(own)}
        self._sizes = [math.prod(whole_shape(one)) for one in parameters]
        self._paths = [_path(one.name) for one in parameters]
        self.sources: dict[int, list[int]] = {}  # by position in the copy
        self.merged: set[int] = set()  # the adapters among those
        self.by_value: set[int] = set()  # positions that have held their sources' values
        self._initial = trained.before(trained.step_of(copy.start))
        snapshots = trained.snapshots()
        self._match_digests(snapshots)
        self._match_names(snapshots[0])
        self._match_norms(self._initial)
        self._match_fused(self._initial)
        self._match_adapters()
        known = np.concatenate([one.digests for one in snapshots])
        changed = copy.changed_in > 0
        self.is_exact = bool(np.isin(copy.digests[changed & (copy.norms > 0)], known).any())

    def _take(self, position: int, sources: list[int], by_value: bool) -> None:
        self.sources[position] = sources
        if by_value:
            self.by_value.add(position)

    def _left(self) -> tuple[list[int], list[int]]:
        """Of the copy, and of the models that it has been seen to follow."""
        taken = {n for sources in self.sources.values() for n in sources}
        models = {self._parameters[n].model for n in taken}
        free = sorted(self._free - taken)
        return (
            [at for at in range(len(self._rows)) if at not in self.sources],
            [n for n in free if not models or self._parameters[n].model in models],
        )

    def _match_digests(self, snapshots: list[Snapshot]) -> None:
        """A value that several parameters have had, such as all ones, says nothing."""
        copy, holders = self._copy, defaultdict(set)
        wanted = np.concatenate([copy.first_digests, copy.digests])
        for snapshot in snapshots:
            for number in np.flatnonzero(np.isin(snapshot.digests, wanted)).tolist():
                if number in self._free:
                    holders[int(snapshot.digests[number])].add(number)
        for at, row in enumerate(self._rows):
            found = holders[int(copy.digests[at])] or holders[int(copy.first_digests[at])]
            if len(found) == 1 and not _looks_constant(copy.first_norms[at], math.prod(row.shape)):
                self._take(at, list(found), True)

    def _match_names(self, baseline: Snapshot) -> None:
        """Either name may have a prefix of its own. The one that most parameters agree on wins."""
        positions, free = self._left()
        by_end = defaultdict(list)
        for number in free:
            for skipped in range(min(4, len(self._paths[number]))):
                by_end[self._paths[number][skipped:]].append((number, skipped))
        offers: dict[tuple[object, ...], dict[int, int]] = defaultdict(dict)
        for at in positions:
            path = _path(self._rows[at].name)
            for cut in range(max(1, min(3, len(path) - 1))):
                for number, skipped in by_end.get(path[cut:], ())[:64]:
                    if self._fits(at, self._sizes[number]):
                        model = self._parameters[number].model
                        offers[model, path[:cut], self._paths[number][:skipped]][at] = number
        known = Counter(self._prefixes(at, own[0]) for at, own in self.sources.items())

        def merit(key: tuple[object, ...]) -> tuple[int, ...]:
            pairs = offers[key].items()
            equal = sum(self._was_equal(at, [n], baseline) for at, n in pairs)
            return len(pairs) + known[key], equal, -len(str(key))

        if offers:
            best = max(offers, key=merit)
            # A name or two fit by chance, as `0.bias` does.
            if (
                2 * merit(best)[0] >= len(self._rows)
                or known[best]
                or self._copy.description.engine
            ):
                for at, number in offers[best].items():
                    self._take(at, [number], self._was_equal(at, [number], baseline))

    def _prefixes(self, position: int, number: int) -> tuple[object, ...]:
        own, other = _path(self._rows[position].name), self._paths[number]
        while own and other and own[-1] == other[-1]:
            own, other = own[:-1], other[:-1]
        return self._parameters[number].model, own, other

    def _fits(self, position: int, size: int) -> bool:
        """An engine's rank may hold a shard, and pads its vocabulary."""
        return bool(self._copy.description.engine) or math.prod(self._rows[position].shape) == size

    def _was_equal(self, position: int, numbers: list[int], *snapshots: Snapshot) -> bool:
        """As far as norms show, which a cast or a transposition leaves nearly as they are."""
        norm, size = self._copy.first_norms[position], math.prod(self._rows[position].shape)
        if _looks_constant(norm, size) or size != sum(self._sizes[n] for n in numbers):
            return False
        is_cast = self._rows[position].dtype != self._parameters[numbers[0]].dtype
        tolerance = CAST_TOLERANCE * min(1, 8 / math.sqrt(size)) if is_cast else 1e-6
        return any(
            math.isclose(
                norm, math.hypot(*one.norms[numbers]), rel_tol=max(tolerance, 2e-5 * is_cast)
            )
            for one in (*snapshots, self._initial)
            if max(numbers) < len(one.norms)
        )

    def _match_norms(self, initial: Snapshot) -> None:
        """Renamed, and cast or gathered from shards."""
        positions, free = self._left()
        by_size = defaultdict(list)
        for number in free:
            by_size[self._sizes[number]].append(number)
        for at in positions:
            alike = [n for n in by_size[math.prod(self._rows[at].shape)] if n < len(initial.norms)]
            if alike:
                nearest = alike[
                    int(abs(initial.norms[alike] - self._copy.first_norms[at]).argmin())
                ]
                if self._was_equal(at, [nearest]):
                    self._take(at, [nearest], True)

    def _match_fused(self, initial: Snapshot) -> None:
        """Several layers of one module in one tensor, such as `qkv_proj`."""
        positions, free = self._left()
        siblings = defaultdict(list)
        for number in free:
            if len(path := self._paths[number]) > 1:
                siblings[path[:-2], path[-1]].append(number)
        runs = defaultdict(list)  # by their joint size
        for numbers in siblings.values():
            for count in range(2, MAX_FUSED + 1):
                for run in zip(*(numbers[at:] for at in range(count)), strict=False):
                    runs[sum(self._sizes[n] for n in run)].append(list(run))
        ends = {(parent[-3:], leaf): numbers for (parent, leaf), numbers in siblings.items()}
        for at in positions:
            path, size = _path(self._rows[at].name), math.prod(self._rows[at].shape)
            named = ends.get((path[:-2][-3:], path[-1]), []) if path else []
            if 1 < len(named) <= MAX_FUSED and self._fits(at, sum(self._sizes[n] for n in named)):
                self._take(at, named, self._was_equal(at, named))
            elif equal := [one for one in runs[size] if self._was_equal(at, one)]:
                self._take(at, equal[0], True)

    def _match_adapters(self) -> None:
        """Low-rank factors beside a frozen weight, which the copy can only have merged into it."""
        beside = defaultdict(list)
        for number in self._left()[1]:
            if (
                self._parameters[number].trainable
                and len(whole_shape(self._parameters[number])) == 2
            ):
                for depth in (1, 2):
                    beside[self._paths[number][:-depth]].append(number)
        for sources in self.sources.values():
            for base in [n for n in sources if not self._parameters[n].trainable]:
                for depth in (1, 2):
                    if factors := self._factors(base, beside[self._paths[base][:-depth]]):
                        sources += factors
                        self.merged.update(factors)
                        break

    def _factors(self, base: int, near: list[int]) -> list[int]:
        shape = whole_shape(self._parameters[base])
        if len(near) != 2 or len(shape) != 2:
            return []
        (a, b), (c, d) = (whole_shape(self._parameters[n]) for n in near)
        fits = (a == d and {b, c} == {*shape}) or (b == c and {a, d} == {*shape})
        return near if fits else []

    @property
    def began_equal(self) -> bool:
        """Whether much of it has held the trained model's values."""
        matrices = [at for at in self.sources if len(self._rows[at].shape) > 1] or self.sources
        return bool(matrices) and 2 * len(self.by_value.intersection(matrices)) >= len(matrices)


def _looks_constant(norm: float, size: int) -> bool:
    return norm == 0 or math.isclose(norm, math.sqrt(size), rel_tol=1e-6)


class Matchings:
    """Matching is slow, so copies that began alike share one, which is renewed ever more rarely."""

    def __init__(self, trained: TrainedWeights) -> None:
        self._trained = trained
        self._known: dict[tuple[object, ...], tuple[object, Matching]] = {}

    def forget(self) -> None:
        self._known = {}

    def of(self, copy: CopyHistory) -> Matching:
        trained = self._trained
        key = copy.kind, copy.first_digests.tobytes(), copy.changes.bit_length()
        age = len(trained.parameters), trained.snapshots()[-1].step.bit_length()
        if key not in self._known or self._known[key][0] != age:
            self._known = {k: one for k, one in self._known.items() if one[0] == age}
            self._known[key] = age, Matching(copy, trained)
        return self._known[key][1]
