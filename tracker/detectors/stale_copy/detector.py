"""Follows the trained weights and each copy apart, and compares them only when asked.

So it makes no difference whose log is read first.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tracker.analysis.checkpoints import PendingSaves
from tracker.analysis.findings import Finding
from tracker.analysis.majority import group_by
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.detectors.base import Detector
from tracker.detectors.stale_copy.explanation import STALE_COPY, explain, explain_saved, holder
from tracker.detectors.stale_copy.history import CopyHistory
from tracker.detectors.stale_copy.matching import Matchings
from tracker.detectors.stale_copy.saved_averages import stale_averages
from tracker.detectors.stale_copy.trained import TrainedWeights
from tracker.detectors.stale_copy.verdicts import Fault, Judge, Verdict
from tracker.runners.probe.events import CopyEvent, CopyReadEvent, Event, RenamedEvent, SavedEvent


class StaleCopy(Detector):
    KINDS = (STALE_COPY,)
    EVENTS = (CopyEvent, CopyReadEvent, SavedEvent, RenamedEvent)
    WHOLE_ATTEMPT = True

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._trained = TrainedWeights()
        self._copies: dict[tuple[str, int], CopyHistory] = {}
        self._judged: dict[tuple[object, ...], tuple[Judge, Verdict | None]] = {}
        self._matchings = Matchings(self._trained)
        self._saves = PendingSaves()
        self._saved: Finding | None = None  # about the first save of a stale average
        self._step, self._was_over = 0, False

    def see_event(self, process: Process, event: Event) -> None:
        if isinstance(event, CopyEvent) and event.rows and not process.group:
            self._copies[process.log, event.number] = CopyHistory(process, event)
        elif isinstance(event, CopyReadEvent) and (process.log, event.number) in self._copies:
            self._copies[process.log, event.number].see(event)
        elif process.rank == 0:  # whose shards the trained digests are of
            self._saves.see(process, event)

    def see_step(self, step: AlignedStep) -> None:
        if not self.attempt.ranks[next(iter(step.ranks))].group:  # Hogwild's workers count apart
            self._trained.see(step)
            self._step = step.number
            self._judge_saves(step.number)

    def _judge_saves(self, before: float) -> None:
        for _, saves in self._saves.take_before(before):
            found = (one for save in saves for one in stale_averages(save, self._trained))
            if self._saved is None and (average := next(found, None)):
                self._saved = explain_saved(average, self._trained.parameters)

    def _in_use(self) -> list[CopyHistory]:
        copies = (one for one in self._copies.values() if one.start and one.uses)
        return sorted(copies, key=lambda one: (one.process.rank or 0, one.process.log))

    def findings(self, now: float) -> Iterator[Finding]:
        if self.attempt.over:
            self._judge_saves(math.inf)
        in_use = list(self._of_copies())
        yield from in_use
        told = {name for one in in_use if one.is_alarm for name in one.parameters}
        if self._saved and told.isdisjoint(self._saved.parameters):
            yield self._saved

    def _of_copies(self) -> Iterator[Finding]:
        if not self._copies or not self._trained.snapshots():
            return
        copies, is_over = self._in_use(), self.attempt.over
        if is_over != self._was_over:  # the last word rests on all that is known
            self._was_over = is_over
            self._matchings.forget()
        followers = {(one.kind, one.first_digests.tobytes()): one for one in copies if one.updates}
        earlier, self._judged = self._judged, {}
        stale: list[tuple[CopyHistory, Judge, Verdict]] = []
        for copy in copies:
            sibling = (
                None if copy.updates else followers.get((copy.kind, copy.first_digests.tobytes()))
            )
            key = (*self._state(copy), sibling and sibling.changes, is_over)
            if key not in self._judged:
                self._judged[key] = earlier.get(key) or self._judge(copy, sibling, is_over)
            judge, verdict = self._judged[key]
            if verdict is not None:
                stale.append((copy, judge, verdict))
        for group in group_by(_without_resting_shards(stale, copies), _identity).values():
            judged = [(judge, verdict) for _, judge, verdict in group]
            yield explain([copy for copy, _, _ in group], judged, self._trained.parameters)

    def _state(self, copy: CopyHistory) -> tuple[object, ...]:
        """All that its verdict rests on. Replicas and shards on many ranks have the same."""
        last = copy.uses[-1]
        step = self._trained.step_of(last)
        own = copy.description.number if last.step else id(copy)
        counts = last.uses, copy.refreshes, copy.changed_in.tobytes()
        return copy.kind, own, step, min(step, self._step), *counts

    def _judge(
        self, copy: CopyHistory, sibling: CopyHistory | None, is_over: bool
    ) -> tuple[Judge, Verdict | None]:
        given = self._trained, self._matchings, is_over
        judge = Judge(copy, *given)
        return judge, judge.verdict(Judge(sibling, *given) if sibling else None)

    def not_checked(self) -> Iterator[str]:
        copies = self._in_use() if self._trained.snapshots() else []
        loaded = (copy for copy in copies if copy.refreshes > 1 and copy.process.is_inference)
        if strange := [copy for copy in loaded if not self._matchings.of(copy).sources]:
            yield f"whether {holder(strange)} is up to date: it matches no trained parameter."
        if given := [copy for copy in copies if copy.has_adapters]:
            yield f"whether {holder(given)} is up to date: it keeps LoRA adapters apart."


def _without_resting_shards(
    stale: list[tuple[CopyHistory, Judge, Verdict]], copies: list[CopyHistory]
) -> Iterator[tuple[CopyHistory, Judge, Verdict]]:
    """One rank's shard rightly rests while another's follows, as unused tokens' embeddings do."""
    if not stale:
        return
    followed = {}
    for key, own in group_by(copies, lambda one: (one.kind, one.description.number)).items():
        is_sharded = np.any([one.first_digests != own[0].first_digests for one in own], axis=0)
        follows = np.any([one.changed_in == max(one.changes, 1) for one in own], axis=0)
        followed[key] = np.flatnonzero(is_sharded & follows).tolist()
    for copy, judge, verdict in stale:
        if verdict.fault is not Fault.PARTIAL or not copy.uses[-1].step:
            yield copy, judge, verdict
        elif left := sorted(verdict.stale.keys() - followed[copy.kind, copy.description.number]):
            yield copy, judge, replace(verdict, stale={at: verdict.stale[at] for at in left})


def _identity(stale: tuple[CopyHistory, Judge, Verdict]) -> tuple[object, ...]:
    description = stale[0].description
    site = [(one.file, one.line) for one in description.stack[-1:]]
    return description.model, description.within, *site, stale[2].fault
