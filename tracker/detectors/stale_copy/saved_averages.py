"""An average that is never called, such as a dict of tensors, shows only when it is saved."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from tracker.analysis.checkpoints import Save, match_by_name
from tracker.detectors.stale_copy.history import words_in
from tracker.detectors.stale_copy.trained import TrainedWeights, drifts
from tracker.detectors.stale_copy.verdicts import (
    AVERAGE_WORDS,
    FROZEN_WORDS,
    MIN_STEPS,
    hidden_by_rounding,
)


class StaleAverage(NamedTuple):
    save: Save
    prefix: str  # of its keys
    stale: list[int]  # the trained parameters of which it still has the initial values


def stale_averages(save: Save, trained: TrainedWeights) -> Iterator[StaleAverage]:
    """Those that the file's name or their keys call so, and that have moved in other layers."""
    # An average may be updated only every few steps.
    snapshots = trained.between(0, save.event.step - MIN_STEPS + 1)
    if len(snapshots) < 2:
        return
    parameters, initial = trained.parameters, snapshots[0].digests
    is_initial: dict[str, dict[int, bool]] = defaultdict(dict)
    for match in match_by_name(save.event.tensors, parameters):
        number, key = match.positions[0], save.event.tensors[match.tensor].key
        if len(match.positions) == 1 and number < len(initial):
            prefix = key.removesuffix(parameters[number].name)
            is_initial[prefix][number] = match.digest == int(initial[number])
    for prefix, own in is_initial.items():
        # The file of a whole checkpoint may be named after the experiment.
        words = words_in(f"{prefix} {PurePath(save.path).name if len(is_initial) == 1 else ''}")
        if words.isdisjoint(AVERAGE_WORDS) or not words.isdisjoint(FROZEN_WORDS):
            continue
        if all(own.values()):  # it may begin later
            continue
        moved = drifts(snapshots, len(parameters))
        unchanged = [n for n, is_same in own.items() if is_same and moved[n]]
        layers = {
            parameters[n].name.rpartition(".")[0]
            for n in unchanged
            if moved[n] >= hidden_by_rounding(parameters[n].dtype, parameters[n].shape)
            and len(parameters[n].shape) > 1
        }
        if stale := [n for n in unchanged if parameters[n].name.rpartition(".")[0] in layers]:
            yield StaleAverage(save, prefix.rstrip("."), stale)
