"""Renumbers steps that were logged twice, after a counter's restart or a resume."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from tracker.analysis import phrases
from tracker.importers import groups
from tracker.importers.groups import Index, Mask, Steps
from tracker.importers.source_run import ImportContext, check_step
from tracker.logs.metric_values import NO_STEP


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
    steps: Steps  # `NO_STEP` for a value that a resume abandoned
    guesses: dict[Guess, tuple[int, str]] = field(default_factory=dict)  # where first, and why

    def guess(self, kind: Guess, position: int, step: int = 0, before: int = 0) -> None:
        self.guesses.setdefault(kind, (position, kind.value.format(step=step, before=before)))


def usual_interval(steps: Steps) -> int:
    """The usual distance from one logged step to the next."""
    distances = np.diff(steps).view(np.uint64)[steps[1:] > steps[:-1]]
    middle = (len(distances) - 1) // 2
    return int(np.partition(distances, middle)[middle]) if len(distances) else 1


def shifted(steps: Steps, offsets: Sequence[int], which: Index | int = 0) -> Steps:
    """Each step plus the offset at `which`. The sums must fit 64 bits; an offset need not."""
    return steps + np.array([offset % 2**64 for offset in offsets], np.uint64).view(np.int64)[which]


def abandoned(steps: Steps, resumes: Sequence[tuple[int, int]]) -> Mask:
    """A resume is a position and a step. It gives up earlier values from that step on."""
    kept_up_to = np.full(len(steps) + 1, 2**63 - 1)
    for position, step in resumes:
        kept_up_to[position] = min(kept_up_to[position], max(step - 1, NO_STEP))
    return steps > np.minimum.accumulate(kept_up_to[::-1])[-2::-1]


def renumber(steps: Steps, main: Index) -> Renumbering:
    """`main` are the positions of the main curve. The values between them move along with it."""
    found, curve = Renumbering(steps), steps[main]
    if groups.rises(curve) or len(groups.distinct(curve)) == len(curve):
        return found
    if not steps.any():
        found.steps = np.arange(len(steps))
        found.guess(Guess.NO_STEPS, 0)
        return found
    interval = usual_interval(curve)
    backs = np.flatnonzero(curve[1:] < curve[:-1]) + 1
    restarts = curve[backs] <= min(curve.item(0), interval)
    rises = np.count_nonzero(curve[1:] > curve[:-1])
    others = len(curve) - 1 - rises
    # Several writers, or shuffled rows. Leaving values out takes the clearer evidence.
    if rises <= others or (not restarts.all() and rises < 2 * others):
        return found
    jumps = []
    for n, is_restart in zip(backs.tolist(), restarts.tolist(), strict=True):
        start, step = main.item(n), curve.item(n)
        kind = Guess.RESTART if is_restart else Guess.RESUME
        found.guess(kind, start, step, before=curve.item(n - 1))
        while start - 1 > main[n - 1] and steps[start - 1] <= step:
            start -= 1
        jumps.append((start, step, is_restart))
    found.steps = _counted_on(steps, jumps, interval)
    return found


def _counted_on(steps: Steps, jumps: list[tuple[int, int, bool]], interval: int) -> Steps:
    """A jump is its position, the curve's next step, and whether it is a restart or a resume."""
    starts = [(0, 0), *((position, step) for position, step, is_restart in jumps if is_restart)]
    resumes: list[list[tuple[int, int]]] = [[]]
    for position, step, is_restart in jumps:
        if is_restart:
            resumes.append([])
        else:
            resumes[-1].append((position - starts[len(resumes) - 1][0], step))
    parts, highest = [], NO_STEP
    stretches = np.split(steps, [position for position, _ in starts[1:]])
    for own, (position, first), resumed in zip(stretches, starts, resumes, strict=True):
        offset, is_gone = highest + interval - first if position else 0, abandoned(own, resumed)
        highest = max(highest, check_step(own[~is_gone].max().item() + offset))
        parts.append(np.where(is_gone, NO_STEP, shifted(own, [offset])))
    return np.concatenate(parts)


def steps_by_key(
    series: dict[str, Index],
    steps: Steps,
    hashes: Index,
    source: str,
    context: ImportContext,
    shared: Container[str] = (),
) -> Steps:
    """For a tool that keeps each key apart: the step of each value, if it is in any `series`.

    The `shared` keys had several writers at once, so a step that goes back shows nothing.
    """
    renumbered = np.full(len(steps), NO_STEP)
    guessed: dict[Guess, dict[str, str]] = defaultdict(dict)
    for key, positions in series.items():
        renumbered[positions] = own = steps[positions]
        if groups.rises(own):
            continue
        # Lightning writes `epoch` again with each group of metrics, which is no repeat.
        main = np.flatnonzero(groups.changes(own) | groups.changes(hashes[positions]))
        found = renumber(own, main[:0] if key in shared else main)
        curve = found.steps[main]
        curve = curve[curve != NO_STEP]
        if len(repeats := np.flatnonzero(groups.places(groups.numbered(curve)))):
            found.guess(Guess.REPEAT, 0, curve.item(repeats[0]))
        renumbered[positions] = found.steps
        for kind, (_, message) in found.guesses.items():
            guessed[kind][key] = message
    for keys in guessed.values():
        context.note(f"{source}, {phrases.listed(list(keys))}: {next(iter(keys.values()))}")
    return renumbered
