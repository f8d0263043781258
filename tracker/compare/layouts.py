"""The ways in which shards that declare no placement may make up a whole parameter."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from itertools import accumulate, permutations

from tracker.analysis import phrases
from tracker.compare.shards import Shard
from tracker.compare.sketch import Shape, Sketch, joined

MAX_PERMUTED = 4  # shards; of more than that, only reversals and rotations are tried

Grouping = tuple[tuple[int, ...], ...]
Groups = tuple[tuple[Shard, ...], ...]  # the shards of each replica


@cache
def groupings(members: int) -> tuple[Grouping, ...]:
    """Every way to group members along an axis of a regular mesh, the smallest groups first."""
    found = []
    for count in divisors(members):
        for stride in divisors(members // count) if count > 1 else [1]:
            firsts = (first for first in range(members) if first // stride % count == 0)
            found.append(tuple(tuple(range(n, n + count * stride, stride)) for n in firsts))
    return tuple(found)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


class Split(Enum):
    NONE = "whole"
    ROWS = "by rows"
    COLUMNS = "by columns"
    BLOCKS = "by rows and columns"


@dataclass(frozen=True)
class Replica:
    """One whole parameter, and the ranks that hold it between them."""

    ranks: tuple[int, ...]
    sketch: Sketch


@dataclass(frozen=True)
class Layout:
    groups: Groups
    split: Split
    shape: Shape
    corners: tuple[Shape, ...]  # of the shards
    order: tuple[int, ...] = ()  # the shard at each place, unless they are in rank order

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @cached_property
    def replicas(self) -> list[Replica]:
        return [self._replica(group) for group in self.groups]

    @cached_property
    def first(self) -> Sketch:
        return self._replica(self.groups[0]).sketch

    def _replica(self, group: Sequence[Shard]) -> Replica:
        ranks = tuple(sorted(rank for shard in group for rank in shard.ranks))
        if self.split is Split.NONE:
            return Replica(ranks, group[0].sketch)
        parts = [
            shard.sketch.placed(self.shape, *corner)
            for shard, corner in zip(group, self.corners, strict=True)
        ]
        return Replica(ranks, joined(parts))

    def __str__(self) -> str:
        group = self.groups[0]
        if self.split is Split.NONE:
            shards = len(group[0].ranks)
            text = "whole" if shards == 1 else f"a DTensor in {shards} shards"
            if group[0].partition:
                text = f"flat partitions on {shards} ranks"
        else:
            is_vector = self.shape[0] == 1 and self.split is Split.COLUMNS
            how = "" if is_vector else f" {self.split.value}"
            text = phrases.count(len(group), "shard") + how
        return text if len(self.groups) == 1 else f"{len(self.groups)} replicas, each {text}"

    def permuted(self) -> Iterator["Layout"]:
        """With the shards in other orders than that of their ranks."""
        count = len(self.corners)
        natural = tuple(range(count))
        rotations = [natural[by:] + natural[:by] for by in natural]
        orders = permutations(natural) if count <= MAX_PERMUTED else [*rotations, natural[::-1]]
        for order in orders:
            groups = tuple(tuple(group[index] for index in order) for group in self.groups)
            if order != natural and self.split is not Split.NONE:
                for layout in _splits(groups):
                    if (layout.split, layout.shape) == (self.split, self.shape):
                        yield Layout(groups, self.split, self.shape, layout.corners, order)


def layouts(shards: Sequence[Shard]) -> Iterator[Layout]:
    """Those with the shards in rank order, the simplest first."""
    for grouping in groupings(len(shards)):
        yield from _splits(tuple(tuple(shards[index] for index in group) for group in grouping))


def _splits(groups: Groups) -> Iterator[Layout]:
    shapes, *others = ([shard.sketch.shape for shard in group] for group in groups)
    if any(other != shapes for other in others):
        return
    if len(shapes) == 1:
        yield Layout(groups, Split.NONE, shapes[0], ((0, 0),))
        return
    full = [shape for shape in shapes if 0 not in shape]
    heights, widths = ({shape[axis] for shape in full} for axis in (0, 1))
    if len(heights) == 1:
        *lefts, width = accumulate((w if h else 0 for h, w in shapes), initial=0)
        yield Layout(groups, Split.COLUMNS, (max(heights), width), tuple((0, x) for x in lefts))
    if len(widths) == 1:
        *tops, height = accumulate((h if w else 0 for h, w in shapes), initial=0)
        yield Layout(groups, Split.ROWS, (height, max(widths)), tuple((top, 0) for top in tops))
    if len(set(shapes)) == 1 and heights != {1}:
        yield from _blocks(groups, len(shapes), *shapes[0])


def _blocks(groups: Groups, count: int, height: int, width: int) -> Iterator[Layout]:
    for across in divisors(count)[1:-1]:
        down = count // across
        by_rows = [divmod(index, across) for index in range(count)]
        by_columns = [divmod(index, down)[::-1] for index in range(count)]
        for places in (by_rows, by_columns):
            corners = tuple((row * height, column * width) for row, column in places)
            yield Layout(groups, Split.BLOCKS, (down * height, across * width), corners)
