"""Whether the batches after a resume are those that would have followed the save."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.run_history import Batches
from tracker.detectors.inexact_resume.difference import Difference
from tracker.detectors.repeated_data.epoch import Epoch, is_same
from tracker.logs.arrays import unpack
from tracker.runners.probe.events import EpochEvent, ResumedEvent, TrainingStateEvent

_MIN_EQUAL = 3  # batches in a row; with few distinct samples, one or two are equal by chance


@dataclass
class DataPosition:
    before: Batches  # up to the save
    after: Batches  # from the resume on
    resumed: ResumedEvent
    at_save: TrainingStateEvent | None
    epochs: tuple[EpochEvent | None, EpochEvent | None]  # as of the save, and of the resume

    def difference(self) -> Difference | None:
        before, after = self.before, self.after
        if self._has_text_begun_again():
            step = phrases.step(self.resumed.step)
            clause = f"batches were trained on again: step {step} went back to its epoch's first"
            return Difference("data", clause)
        if len(before.steps) < 2 or len(after.steps) < 2 or after.digests[0] == after.digests[1]:
            return None
        if self._is_reshuffled():
            clause = (
                "the epoch was shuffled anew, so other batches were skipped than were trained on"
            )
            return Difference("data order", clause)
        follows = self._known_to_follow()
        # An earlier epoch, or an earlier model's training, may show that these two belong together.
        if (
            (before.digests[:-1] == before.digests[-1]) & (before.digests[1:] == after.digests[0])
        ).any():
            return None
        if (replayed := self._replayed()) is None:
            return self._by_numbers()
        # The data comes round again after as many steps, so the epoch had ended.
        period = len(before.steps) - replayed
        has_gone_past = len(after.steps) > period
        if has_gone_past and after.digests[period] == after.digests[0] and follows is None:
            return None
        back = f"step {phrases.step(int(after.steps[0]))} went back {phrases.count(period, 'step')}"
        if self._has_ended and follows is None:
            clause = f"the next epoch was shuffled as an earlier one: {back} in the data"
            return Difference("data order", clause) if self.resumed.shuffled else None
        is_known = follows is not None or has_gone_past or self._has_ended is not None
        clause = f"batches were trained on again: {back} in the data"
        if follows is not None:
            clause = f"the place in the epoch was lost: {back} in the data"
        return Difference("data", clause, may_be_meant=not is_known)

    @cached_property
    def _stride(self) -> int | None:
        """The batches that a step draws, if its last steps before the save drew equally many."""
        strides = np.diff(self.before.numbers[-5:])
        own = set(strides[strides > 0].tolist())
        return own.pop() if len(own) == 1 else None

    @cached_property
    def _has_ended(self) -> bool | None:
        """Whether the save came at the end of an epoch, if that is known."""
        number, at_save = int(self.before.numbers[-1]), self.at_save
        if number and (length := (at_save and at_save.epoch_length) or self.resumed.epoch_length):
            return number + (self._stride or 1) > length
        return at_save.exhausted if number and at_save and self.resumed.iterable else None

    def _has_text_begun_again(self) -> bool:
        """Batches with no tensor, as GRPO's prompts, are known only by their shuffled indices."""
        then, now = self.epochs
        if not (then and now and now.shuffle and now.steps[0] == self.resumed.step):
            return False
        old, new = Epoch(then), Epoch(now)
        # A script that draws batches to skip them has more in its first step.
        is_same_pace = then.steps.count(old.step) == now.steps.count(new.step)
        is_shuffled_text = not new.samples.any() and bool((np.diff(new.indices) < 0).any())
        return is_shuffled_text and is_same_pace and is_same(old.indices, new.indices, _MIN_EQUAL)

    def _is_reshuffled(self) -> bool:
        """Whether it drew its way to the right place in an epoch that begins with other samples."""
        (then, now), before, stride = self.epochs, self.before, self._stride
        if not (then and now and stride) or self.after.numbers[0] != before.numbers[-1] + stride:
            return False
        is_current = (np.diff(before.numbers[before.steps >= then.steps[0]]) > 0).all()
        is_alike = (then.sampler, then.length) == (now.sampler, now.length) and not now.repeats
        old, new = (unpack(one.indices, "<u4") for one in (then, now))
        count = min(len(old), len(new))
        is_other = old.all() and new.all() and (old[:count] != new[:count]).any()
        is_comparable = then.sizes[0] == now.sizes[0] and now.steps[0] == self.resumed.step
        return bool(is_current and is_alike and is_comparable and is_other)

    def _known_to_follow(self) -> int | None:
        """Where epochs have one order: the batch that followed those before the save last time."""
        digests, numbers = self.before.digests, self.before.numbers
        same = (digests[:-1] == digests[-1]) & (numbers[:-1] == numbers[-1])
        for at in np.flatnonzero(same)[::-1][:8].tolist():
            count = min(_MIN_EQUAL, at + 1)
            if np.array_equal(digests[at + 1 - count : at + 1], digests[-count:]):
                return int(at + 1)
        return None

    def _replayed(self) -> int | None:
        """Where the first batches after the resume had come before it."""
        before, after = self.before, self.after
        for at in np.flatnonzero(before.digests == after.digests[0])[::-1][:8].tolist():
            count = min(_MIN_EQUAL, len(before.steps) - at, len(after.steps))
            is_same_number = 0 < before.numbers[at] == after.numbers[0]
            is_equal = np.array_equal(before.digests[at : at + count], after.digests[:count])
            if is_equal and (count == _MIN_EQUAL or is_same_number):
                return int(at)
        return None

    def _by_numbers(self) -> Difference | None:
        """The batches are new: they were skipped to, shuffled anew, or augmented at random."""
        before, after, stride, at_save = self.before, self.after, self._stride, self.at_save
        last, first = int(before.numbers[-1]), int(after.numbers[0])
        length = self.resumed.epoch_length
        is_alike = before.rows[-1] == after.rows[0] and after.numbers[1] - first == stride
        if not stride or not is_alike or (at_save and at_save.epoch_length != length):
            return None  # another loader, or what is left of it
        start = max(stride, int(before.numbers.min()))  # more where the script draws ahead
        if self._has_ended:
            if last != length:
                return None
            last = start - stride
        if (count := first - last - stride) > 0:
            what = "1 batch was" if count == 1 else f"{count:,} batches were"
            return Difference("data", f"{what} skipped, from batch {last + 1:,} of the epoch on")
        if not count or self._has_ended:
            return None
        # A sampler that leaves out what was trained on also counts from 1, but its epoch is short.
        ends = np.flatnonzero(np.diff(after.numbers) <= 0)
        reached = int(after.numbers[ends[0] if len(ends) else -1])
        is_wrong = first > start or reached > (length or 0) - last + stride
        if at_save and length and not self.resumed.repeats and is_wrong:
            clause = f"the epoch went on from batch {first - stride + 1:,}, not {last + 1:,}"
            return Difference("data", f"{clause} of its {length:,}")
        return None
