"""Remembers at which steps each rank's weights were compared with its replicas'."""

from collections import defaultdict
from collections.abc import Iterator, Set

from tracker.analysis.assessment import Compared

_MAX_RANGES = 64  # for one set of ranks; beyond that, the oldest are joined


class Comparisons:
    def __init__(self) -> None:
        self._steps: dict[frozenset[int], list[range]] = defaultdict(list)

    def add(self, step: int, ranks: frozenset[int]) -> None:
        if not ranks:
            return
        ranges = self._steps[ranks]
        last = ranges[-1] if ranges else None
        if last and step > last[-1] and (len(last) == 1 or step == last[-1] + last.step):
            ranges[-1] = range(last[0], step + 1, step - last[-1])
            return
        ranges.append(range(step, step + 1))
        if len(ranges) > _MAX_RANGES:
            first, second = ranges[:2]
            ranges[:2] = [range(first[0], second[-1] + 1, max(first.step, second.step))]

    def rows(self, attempt: int, among: Set[int]) -> Iterator[Compared]:
        for ranks, ranges in self._steps.items():
            if own := sorted(ranks & among):
                yield from (Compared(attempt, own, one[0], one[-1], one.step) for one in ranges)
