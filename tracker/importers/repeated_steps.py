"""Renumbers steps that were logged twice, after a counter's restart or a resume."""

import heapq
import itertools
import statistics
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from tracker.analysis import phrases
from tracker.importers.source_run import ImportContext


class Guess(Enum):
    """How repeated steps were read, as the user is told."""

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
class Renumbering:
    steps: list[int | None]  # None for a value that a resume abandoned
    guesses: dict[Guess, tuple[int, str]] = field(default_factory=dict)  # where first, and why

    def guess(self, kind: Guess, position: int, step: int = 0, before: int = 0) -> None:
        self.guesses.setdefault(kind, (position, kind.value.format(step=step, before=before)))


def usual_interval(steps: Sequence[int]) -> int:
    """The usual distance from one logged step to the next."""
    return statistics.median_low([b - a for a, b in itertools.pairwise(steps) if b > a] or [1])


def renumber(steps: Sequence[int], main: Sequence[int]) -> Renumbering:
    """`main` are the positions of the main curve. The values between them move along with it."""
    found = Renumbering(list(steps))
    curve = [steps[position] for position in main]
    if len(set(curve)) == len(curve):
        return found
    if not any(steps):
        found.steps[:] = range(len(steps))
        found.guess(Guess.NO_STEPS, 0)
        return found
    interval = usual_interval(curve)
    backs = [n for n in range(1, len(curve)) if curve[n] < curve[n - 1]]
    restarts = {n for n in backs if curve[n] <= min(curve[0], interval)}
    rises = sum(b > a for a, b in itertools.pairwise(curve))
    others = len(curve) - 1 - rises
    # Several writers, or shuffled rows. Leaving values out takes the clearer evidence.
    if rises <= others or (len(restarts) < len(backs) and rises < 2 * others):
        return found
    jumps = {}
    for n in backs:
        start = main[n]
        while start - 1 > main[n - 1] and steps[start - 1] <= curve[n]:
            start -= 1
        jumps[start] = n
    offset = 0
    highest: list[tuple[int, int]] = []  # a heap of the steps that are kept, negated
    for position, step in enumerate(steps):
        if n := jumps.get(position, 0):
            kind = Guess.RESTART if n in restarts else Guess.RESUME
            found.guess(kind, main[n], curve[n], before=curve[n - 1])
            if kind is Guess.RESTART:
                offset = -highest[0][0] + interval - curve[n]
            while highest and -highest[0][0] >= curve[n] + offset:
                found.steps[heapq.heappop(highest)[1]] = None
        found.steps[position] = step + offset
        heapq.heappush(highest, (-step - offset, position))
    return found


Point = tuple[int, int]  # a step, and a hash of its value


def steps_by_key(
    series: Mapping[str, Sequence[Point]],
    source: str,
    context: ImportContext,
    shared: Container[str] = (),
) -> dict[str, Iterator[int | None]]:
    """For a tool that keeps each key apart: the step of each of its values, in their order.

    The `shared` keys had several writers at once, so a step that goes back shows nothing.
    """
    steps = {}
    guessed: dict[Guess, dict[str, str]] = defaultdict(dict)
    for key, points in series.items():
        # Lightning writes `epoch` again with each group of metrics, which is no repeat.
        main = [n for n, point in enumerate(points) if not n or point != points[n - 1]]
        found = renumber([step for step, _ in points], () if key in shared else main)
        seen = set()
        for position in main:
            if (step := found.steps[position]) is not None and step in seen:
                found.guess(Guess.REPEAT, position, step)
            seen.add(step)
        steps[key] = iter(found.steps)
        for kind, (_, message) in found.guesses.items():
            guessed[kind][key] = message
    for keys in guessed.values():
        context.note(f"{source}, {phrases.listed(list(keys))}: {next(iter(keys.values()))}")
    return steps
