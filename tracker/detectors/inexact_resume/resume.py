"""One optimizer's resume on one rank, and all the ways in which it differs from the save."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tracker.analysis.steps import Table
from tracker.detectors.inexact_resume.difference import HALF, Difference
from tracker.detectors.inexact_resume.optimizer_state import (
    State,
    has_other_settings,
    least_different,
    lost_schedule,
)
from tracker.detectors.inexact_resume.weights import LoadedWeights, changed_since, lost_buffers
from tracker.logs.arrays import unpack
from tracker.runners.probe.events import (
    LoadedEvent,
    ResumedEvent,
    SavedOptimizer,
    TrainingStateEvent,
)


@dataclass
class Verdict:
    source: LoadedEvent  # the file that best stands for the checkpoint
    weights: dict[str, str] = field(default_factory=dict)  # the reasons, by parameter
    differences: list[Difference] = field(default_factory=list)  # in all else
    got_no_weights: bool = False
    has_state: bool = False  # the optimizer has taken some, so this is no fine-tune
    goes_on: bool = False  # the optimizer is as it was saved, if only because it keeps no state
    is_new_stage: bool = False
    is_own: bool = False  # the rank had these very weights when it saved its optimizer


@dataclass
class Resume:
    rank: int
    event: ResumedEvent
    table: Table
    loads: Sequence[LoadedEvent]
    first_rate: float | None  # of this attempt
    trains_others: bool  # than any optimizer did before, as after unfreezing
    counts_on: bool = False  # the job's own count of steps does, so it means to resume

    def judge(
        self, saves: Iterable[TrainingStateEvent], passed_over: TrainingStateEvent | None
    ) -> Verdict | None:
        """Given what was in force at the rank's own saves. None if nothing was resumed.

        `passed_over` is the one beside which another rank saved the file that it has loaded.
        """
        event, digests = self.event, unpack(self.event.digests, "<u8").tolist()
        if len(digests) != len(self.table.parameters):
            return None
        weights = LoadedWeights(self.loads, event, self.table, digests)
        now = State(event.state or SavedOptimizer(states=0))
        saved = [one for load in self.loads for one in load.optimizers]
        in_files = [state for one in saved if (state := now.lined_up(one))]
        at_save, then = _same_step(now, saves)
        if passed_over and not then:
            states = map(State, passed_over.optimizers)
            at_save, then = passed_over, [one for one in states if one.names == now.names]
        # An optimizer whose state is in no file may have been left out, and be meant to be new.
        if len(saved) < event.optimizers and not now.digests:
            saved, in_files = [], []
            if at_save and (at_save.apart or self.counts_on) and event.optimizers == 1:
                saved = [one.optimizer for one in then]
        has_state = bool(now.digests) if event.state else bool(event.states)
        is_evident = has_state and bool(saved or then)
        ignored = weights.ignored()
        if ignored and (is_evident or self._was_meant_for_it(ignored[0])):
            return Verdict(ignored[0], ignored[1], got_no_weights=True, has_state=has_state)
        from_half = weights.from_half() if saved else {}
        if not (weights.source or is_evident or then or from_half):
            return None
        source = weights.source or max(reversed(self.loads), key=lambda load: bool(load.tensors))
        verdict = Verdict(source, has_state=is_evident, is_own=bool(then and saved))
        if not (saved or is_evident):  # a new head on pretrained weights is no resume
            return verdict
        verdict.weights = weights.lost()
        if not has_state and not any(event.schedulers):
            is_other = has_other_settings(saved, event, self.first_rate)
            lengths = {event.epoch_length, at_save and at_save.epoch_length} - {None}
            verdict.is_new_stage = is_other or self.trains_others or len(lengths) > 1
        was_trained_in_half = any(one.dtype in HALF for s in in_files for one in s.tensors.values())
        if was_trained_in_half:
            lost = verdict.weights.items()
            verdict.weights = {name: why for name, why in lost if name not in from_half}
        tensors = [one for load in self.loads for one in load.tensors]
        if len(then) == 1:
            verdict.weights |= changed_since(now, then[0], tensors, passed_over is not None)
        if has_state:
            verdict.differences += least_different(now, then or in_files)
        elif all(one.states for one in saved) and all(one.digests for one in in_files):
            verdict.differences.append(
                Difference("optimizer", "the optimizer's state started empty")
            )
        verdict.goes_on = not verdict.is_new_stage and (has_state or not verdict.differences)
        if self.rank == 0 and verdict.goes_on:  # DDP gives the others rank 0's buffers
            before = at_save.buffers if at_save else ()
            verdict.differences += lost_buffers(event.buffers, tensors, before)
        verdict.differences += lost_schedule(self.loads, event, self.first_rate)
        if is_evident:
            verdict.differences = [
                one if one.what == "schedule" else replace(one, is_certain=True)
                for one in verdict.differences
            ]
        return verdict

    def _was_meant_for_it(self, load: LoadedEvent) -> bool:
        """As opposed to a teacher's weights, say, or those of an evaluation."""
        event = self.event
        return not (event.elsewhere or event.later) and (load.step == 0 or bool(event.filled))


def _same_step(
    now: State, saves: Iterable[TrainingStateEvent]
) -> tuple[TrainingStateEvent | None, list[State]]:
    """The save whose weights or state these are, and the optimizers that this one may have been."""
    best: tuple[tuple[int, bool], TrainingStateEvent | None, list[State]] = ((0, False), None, [])
    for save in saves:
        then = [state for one in save.optimizers if now.is_of_the_same_step(state := State(one))]
        if then and (likeness := (max(map(now.count_equal, then)), save.apart)) >= best[0]:
            best = likeness, save, then
    return best[1:]
