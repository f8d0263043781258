"""What a writer meant by a step that it had logged before: a restart, or a resume."""

import heapq
import itertools
import statistics
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from tracker.analysis import phrases
from tracker.importers.records import Reading


class Doubt(Enum):
    RESTART = (
        "step {before} is followed by step {step}. Read as a counter that restarts, so the steps "
        "after it are counted on."
    )
    RESUME = (
        "step {before} is followed by step {step}. Read as a resume, so the earlier values from "
        "step {step} on are left out."
    )
    NO_STEPS = "every step is 0, so the values are counted from 0."
    REPEAT = "step {step} is logged more than once. Every value is kept."


@dataclass
class Timeline:
    steps: list[int | None]  # None for a value that a resume abandoned
    doubts: dict[Doubt, tuple[int, str]] = field(default_factory=dict)  # first position, and words

    def doubt(self, kind: Doubt, position: int, step: int = 0, before: int = 0) -> None:
        self.doubts.setdefault(kind, (position, kind.value.format(step=step, before=before)))


def stride(steps: Sequence[int]) -> int:
    """The usual distance from one logged step to the next."""
    return statistics.median_low([b - a for a, b in itertools.pairwise(steps) if b > a] or [1])


def straighten(steps: Sequence[int], leads: Sequence[int]) -> Timeline:
    """`leads` are the positions of one series. Whatever lies between them goes along with it."""
    timeline = Timeline(list(steps))
    own = [steps[position] for position in leads]
    if len(set(own)) == len(own):
        return timeline
    if not any(steps):
        timeline.steps[:] = range(len(steps))
        timeline.doubt(Doubt.NO_STEPS, 0)
        return timeline
    gap = stride(own)
    backs = [n for n in range(1, len(own)) if own[n] < own[n - 1]]
    restarts = {n for n in backs if own[n] <= min(own[0], gap)}
    rises = sum(b > a for a, b in itertools.pairwise(own))
    others = len(own) - 1 - rises
    # Several writers, or shuffled rows. Leaving values out takes the clearer evidence.
    if rises <= others or (len(restarts) < len(backs) and rises < 2 * others):
        return timeline
    turns = {}
    for n in backs:
        start = leads[n]
        while start - 1 > leads[n - 1] and steps[start - 1] <= own[n]:
            start -= 1
        turns[start] = n
    offset = 0
    highest: list[tuple[int, int]] = []  # a heap of the steps that stand, negated
    for position, step in enumerate(steps):
        if n := turns.get(position, 0):
            kind = Doubt.RESTART if n in restarts else Doubt.RESUME
            timeline.doubt(kind, leads[n], own[n], before=own[n - 1])
            if kind is Doubt.RESTART:
                offset = -highest[0][0] + gap - own[n]
            while highest and -highest[0][0] >= own[n] + offset:
                timeline.steps[heapq.heappop(highest)[1]] = None
        timeline.steps[position] = step + offset
        heapq.heappush(highest, (-step - offset, position))
    return timeline


Point = tuple[int, int]  # a step, and a hash of its value


def steps_by_key(
    series: Mapping[str, Sequence[Point]],
    source: str,
    reading: Reading,
    shared: Container[str] = (),
) -> dict[str, Iterator[int | None]]:
    """For a tool that keeps each key apart: the step of each of its values, in their order.

    The `shared` keys had several writers at once, so a step that goes back shows nothing.
    """
    steps = {}
    doubted: dict[Doubt, dict[str, str]] = defaultdict(dict)
    for key, points in series.items():
        # Lightning writes `epoch` again with each group of metrics, which is no repeat.
        leads = [n for n, point in enumerate(points) if not n or point != points[n - 1]]
        timeline = straighten([step for step, _ in points], () if key in shared else leads)
        seen = set()
        for position in leads:
            if (step := timeline.steps[position]) is not None and step in seen:
                timeline.doubt(Doubt.REPEAT, position, step)
            seen.add(step)
        steps[key] = iter(timeline.steps)
        for kind, (_, words) in timeline.doubts.items():
            doubted[kind][key] = words
    for keys in doubted.values():
        reading.note(f"{source}, {phrases.listed(list(keys))}: {next(iter(keys.values()))}")
    return steps
