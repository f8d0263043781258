"""Says what a resume has lost. It goes by what every step records, so it needs no sketches."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare.causes.divergence import Cause, divergence, named
from tracker.compare.measurements import Measurements, same_setting
from tracker.compare.recording import Recording
from tracker.compare.tolerances import LOSS_EXACTNESS

_SAME_LOSS = 1e-6  # of it, between two passes that compute the same
_UNRELATED = 0.5  # of their norm, between two matrices
_LOST = {
    Cause.LOST_WEIGHTS: (
        "the weights",
        "Save the whole state_dict in its own dtype, and load it strictly into the model that the "
        "optimizer trains.",
    ),
    Cause.DATA_POSITION: (
        "the position in the data",
        "Save the epoch, the batches done in it and the generator that shuffles; skip those "
        "batches when resuming.",
    ),
    Cause.RNG_STATE: (
        "the state of the random number generators",
        "Save each rank's torch.get_rng_state() and torch.cuda.get_rng_state(), and set them last, "
        "once the model and the DataLoader's iterator have been made.",
    ),
    Cause.OPTIMIZER_STATE: (
        "the optimizer's state",
        "Save the optimizer's state_dict with any master weights, and load it once the optimizer "
        "and its scheduler have been made.",
    ),
    Cause.SCHEDULER: (
        "the learning-rate schedule",
        "Save the scheduler's state_dict, and load it into a scheduler of the same length.",
    ),
    Cause.BUFFERS: (
        "something that the forward pass uses",
        "Look for a buffer or an attribute that is not in the state_dict, a module left in eval "
        "mode, or data that are drawn without a DataLoader.",
    ),
}

Clue = tuple[Cause, str]


@dataclass(frozen=True)
class Resume:
    runs: Measurements  # from the resume on
    reference: Recording  # from its start
    before: Recording | None  # the candidate up to the resume, if this run holds that

    @property
    def start(self) -> int:
        return self.runs.start

    @cached_property
    def steps(self) -> list[int]:
        return sorted({*self.runs.reference.curve_steps} & {*self.runs.candidate.curve_steps})

    @cached_property
    def exact_steps(self) -> list[int]:
        """The steps that have digests, if the weights are equal to the bit at all of them."""
        known = {step: same for step in self.steps if (same := self._equal_at(step)) is not None}
        # Digests that never change are not of the weights, as when a framework keeps those apart.
        changes = {tuple(self.reference.weight_digests(step)) for step in (self.start, *known)}
        return list(known) if all(known.values()) and len(changes) > 1 else []

    def _equal_at(self, step: int, run: Recording | None = None) -> bool | None:
        ours, theirs = (
            one.weight_digests(step) for one in (self.reference, run or self.runs.candidate)
        )
        return ours == theirs if ours and theirs else None

    @cached_property
    def _is_reproducible(self) -> bool:
        """Up to the stop, the two runs gave the same weights to the bit."""
        return bool(self.before and self._equal_at(self.start, self.before))

    @cached_property
    def _is_same_layout(self) -> bool:
        """Then each rank should get the same batches and draw the same numbers in both runs."""
        ours, theirs = (
            (run.backward_passes, [log.shapes for log in run.ranks.values()])
            for run in self.runs.sides.values()
        )
        return ours == theirs

    def finding(self, differs_at: int | None, in_updates: bool) -> Finding | None:
        """`differs_at` is where sketches first differ, and `in_updates` that only updates do."""
        for step in self.steps:
            if differs_at is not None and step > differs_at:
                break
            clues = dict(self._clues(step, step == differs_at, step == differs_at and in_updates))
            if clues:
                return self._finding(step, clues)
            if (self.runs.losses.gap(step) or 0) > self.runs.precision.tolerance:
                break  # the runs have drifted apart, and a schedule may follow the loss
        return None

    def _finding(self, step: int, clues: dict[Cause, str]) -> Finding:
        causes = sorted(clues, key=list(_LOST).index)
        lost = phrases.listed([_LOST[cause][0] for cause in causes], len(causes))
        resumed = self.runs.candidate.resumed
        is_reset = Cause.SCHEDULER in clues and any(0 in one.schedulers for one in resumed)
        return divergence(
            causes[0],
            f"The resume after step {self.start} did not restore {lost}.",
            " ".join(_LOST[cause][1] for cause in causes),
            # A schedule that starts again may give the right rate for a while.
            step=self.start + 1 if is_reset else step,
            ranks=self.runs.candidate.ranks,
            details=[f"At step {step} {clues[cause]}." for cause in causes],
            resumed_after=self.start,
            not_restored=[cause.value for cause in causes],
        )

    def _clues(self, step: int, differs: bool, in_updates: bool) -> Iterator[Clue]:
        runs, is_first = self.runs, step == self.start + 1
        ours, theirs = (run.learning_rates(step) for run in runs.sides.values())
        expected = [rate * runs.gradient_scale for rate in ours]
        odd = [r for r in theirs if ours and not any(same_setting(r, rate) for rate in expected)]
        if odd:
            yield Cause.SCHEDULER, f"the learning rate is {odd[0]:.6g} instead of {expected[0]:.6g}"
        if is_first and self._starts_without_state():
            yield Cause.OPTIMIZER_STATE, "the optimizer starts with no state"
        elif is_first and not odd and (in_updates or self._only_updates_differ(step)):
            yield Cause.OPTIMIZER_STATE, "the same gradients give other updates"
        gap, limit = runs.losses.gap(step) or 0, runs.precision.tolerance / LOSS_EXACTNESS
        is_exact = self._equal_at(step - 1)
        if (differs and not in_updates) or gap > (_SAME_LOSS if is_exact else limit):
            clues = list(self._of_inputs(step))
            if is_first and (weights := self._of_weights()):
                clues.append(weights)
            elif not clues and is_exact and gap > (_SAME_LOSS if self._is_reproducible else limit):
                clues += self._of_the_loss(step)
            yield from clues

    def _starts_without_state(self) -> bool:
        resumed = self.runs.candidate.resumed
        is_empty = bool(resumed) and all(one.state and not one.state.states for one in resumed)
        ours, theirs = (
            max(len(log.optimizers) for log in run.ranks.values())
            for run in self.runs.sides.values()
        )
        if ours > theirs:  # the reference too may begin a stage here, with a new optimizer
            return False
        steps = (step for log in self.reference.ranks.values() for step in log.sketched.values())
        return is_empty and any(s.event.state_sketches for s in steps if s.number <= self.start)

    def _only_updates_differ(self, step: int) -> bool:
        """An optimizer is deterministic, even where a backward pass is not."""
        if not self._equal_at(step - 1) or self._equal_at(step) is not False:
            return False
        ours, theirs = (
            [own.gradients for own in run.digests(step)] for run in self.runs.sides.values()
        )
        return None not in ours and ours == theirs and not self.runs.losses.gap(step)

    def _of_weights(self) -> Clue | None:
        loaded = self.runs.candidate.weight_digests(self.start)
        if self._equal_at(self.start) is False:
            if loaded == self.reference.weight_digests(0):
                return Cause.LOST_WEIGHTS, "the model has its initial weights again"
            if self._is_reproducible and self._is_same_layout:
                return Cause.LOST_WEIGHTS, "the model has other weights than it had at the stop"
        far = [
            name
            for pair in self.runs.matching.pairs
            if len(pair.reference.row.shape) > 1 and not pair.starts_equal
            if max(pair.alignment.start_distances) > _UNRELATED
            for name in pair.names
        ]
        text = f"the weights of {named(far)} have nothing in common with the reference's"
        return (Cause.LOST_WEIGHTS, text) if far else None

    def _of_inputs(self, step: int) -> Iterator[Clue]:
        runs, same_data = self.runs, self.runs.same_data(step)
        batches = self._batches(runs.reference, step), self._batches(runs.candidate, step)
        if not same_data and self._is_same_layout and all(batches):
            same_data = batches[0] == batches[1]
        ours, theirs = (self._random(run, step) for run in runs.sides.values())
        is_reseeded = step == self.start + 1 and theirs == self._random(
            self.reference, step - self.start
        )
        other_numbers = (
            self._is_same_layout and theirs and (ours != theirs if ours else is_reseeded)
        )
        if other_numbers:
            again = "the job draws the random numbers of its first step again"
            yield Cause.RNG_STATE, again if is_reseeded else "the job draws other random numbers"
        # Without a DataLoader, the batch itself may be what is drawn.
        if same_data is False and (batches[1] or not other_numbers):
            is_first = batches[1] and batches[1] == self._batches(self.reference, 1)
            what = "its very first batch again" if is_first else "another batch than the reference"
            yield Cause.DATA_POSITION, f"the job trains on {what}"

    def _of_the_loss(self, step: int) -> Iterator[Clue]:
        """The weights were equal to the bit, and the batches are not seen to differ."""
        runs = self.runs
        ours, theirs = runs.losses.reference[step], runs.losses.candidate[step]
        text = f"the loss is {theirs:.7g} instead of {ours:.7g}, on the same weights"
        steps = (step for log in self.reference.ranks.values() for step in log.sketched.values())
        drawn = [self._random(run, step) for run in runs.sides.values()]
        if not any(one.event.random for one in steps) or (all(drawn) and drawn[0] == drawn[1]):
            yield Cause.BUFFERS, text
        elif self._is_same_layout:
            yield Cause.RNG_STATE, f"{text}, in a job that draws random numbers"

    def _batches(self, run: Recording, step: int) -> list[str]:
        return [own.batch for own in run.digests(step) if own.batch]

    def _random(self, run: Recording, step: int) -> list[int]:
        """Without a DataLoader to mark where an attempt's first step begins, the second speaks."""
        drawn = [one.event.random for one in run.at(step) if one.event.random is not None]
        if step - 1 in (0, self.start) and not self._batches(self.runs.candidate, self.start + 1):
            return [one.event.random for one in run.at(step + 1) if one.event.random is not None]
        return drawn
