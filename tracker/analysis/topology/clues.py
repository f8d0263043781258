"""What shows a job's layout besides its weights: collectives, first steps, and local SGD."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Set

import numpy as np

from tracker.analysis.majority import group_by
from tracker.analysis.state import AlignedStep
from tracker.runners.probe import events

_FULLY_LOGGED_STEPS = (2, 3)  # all their calls are logged, and none of them is the job's setup
_MAX_METRIC_VALUES = 8  # a loss or a few metrics, reduced for a log
_MAX_SIZES = 1024
_FIRST_BATCHES = 8
_INSTRUMENTS = frozenset({"collectives", "calls", "groups"})


class Traffic:
    """Which ranks communicate, and how."""

    def __init__(self) -> None:
        self.connected: set[int] = set()  # ranks that are in a process group with others
        self.recorded: set[int] = set()  # ranks whose collectives have been recorded
        self.uses_all_to_all: set[int] = set()  # as experts do
        self._pipelines: dict[int, set[int]] = {}  # ranks linked by sends and receives
        self._busy: set[int] = set()  # ranks that send more than metrics, or whose calls are unseen
        self._sizes: dict[int, set[int]] = defaultdict(set)  # of what each sent after its setup
        self._calls: list[events.Collective] = []  # of the last event
        self._distinct: list[events.Collective] = []
        self._news = 0  # sizes and links

    def see(self, rank: int, event: events.Event) -> None:
        match event:
            case events.GroupEvent() if len(event.ranks) > 1:
                self.connected.add(rank)
            case events.CallEvent():
                self._see_size(rank, event)
            case events.CollectivesEvent():
                if event.entries is not self._calls:  # most ranks make the same
                    self._calls, self._distinct = event.entries, _distinct(event.entries)
                for call in self._distinct:
                    self._see_size(rank, call)
                    self._see_pattern(rank, call)
            case events.InstrumentFailedEvent() if event.instrument in _INSTRUMENTS:
                self._busy.add(rank)
            case events.SwitchedOffEvent() if not _INSTRUMENTS.isdisjoint(event.instruments):
                self._busy.add(rank)

    def _see_pattern(self, rank: int, call: events.Collective) -> None:
        if call.step:
            self.recorded.add(rank)
        if call.op.replace("_", "").startswith("alltoall"):
            self.uses_all_to_all.add(rank)
        elif call.peer is not None and call.peer not in self.pipeline(rank):
            stages = self.pipeline(rank) | self.pipeline(call.peer)
            self._pipelines.update(dict.fromkeys(stages, stages))
            self._news += 1

    def _see_size(self, rank: int, call: events.Collective) -> None:
        if rank in self._busy or call.step < _FULLY_LOGGED_STEPS[0] or "barrier" in call.op:
            return
        size = math.inf if call.shape is None else math.prod(call.shape)
        is_work = size > _MAX_METRIC_VALUES or call.peer is not None
        if is_work and call.step in _FULLY_LOGGED_STEPS:
            self._busy.add(rank)
        elif size < math.inf and len(self._sizes[rank]) < _MAX_SIZES:
            self._news += size not in self._sizes[rank]
            self._sizes[rank].add(int(size))

    def shares_work(self, rank: int, weight_sizes: Set[int]) -> bool:
        """Whether it may have sent activations, gradients or weights."""
        if rank in self._busy or rank in self.uses_all_to_all or rank in self._pipelines:
            return True
        return not weight_sizes.isdisjoint(self._sizes.get(rank, ()))

    def pipeline(self, rank: int) -> set[int]:
        return self._pipelines.get(rank) or {rank}

    @property
    def version(self) -> tuple[int, ...]:
        """Changes whenever something new has been seen."""
        sets = self.connected, self.recorded, self.uses_all_to_all, self._busy
        return *map(len, sets), self._news


def _distinct(calls: list[events.Collective]) -> list[events.Collective]:
    """Without those that tell `Traffic` nothing new."""
    alike = group_by(calls, lambda call: (call.step, call.op, call.peer, str(call.shape)))
    return [first for first, *_ in alike.values()]


class FirstSteps:
    """How each rank began."""

    def __init__(self) -> None:
        self.digests: dict[int, str] = {}  # of all its weights
        self.losses: dict[int, float] = {}
        self.hyperparameters: dict[int, str] = {}  # at its first update
        self.data_shards: dict[int, int] = {}  # the part of the data set that a sampler gives it
        self.batches: dict[int, list[str]] = {}  # digests of its first ones

    def see(self, step: AlignedStep) -> None:
        for rank, own in step.ranks.items():
            if own.event.digest is not None:
                self.digests.setdefault(rank, own.event.digest)
            if own.loss is not None:
                self.losses.setdefault(rank, own.loss)
            if own.event.data_part is not None:
                self.data_shards.setdefault(rank, own.event.data_part.rank)
            if (batch := own.event.batch) and len(self.batches.get(rank, ())) < _FIRST_BATCHES:
                self.batches.setdefault(rank, []).append(batch)
            if step.number and rank not in self.hyperparameters:
                self.hyperparameters[rank] = json.dumps([own.event.lr, own.settings])


class IntendedDivergence:
    """Notices that replicas are meant to differ: under local SGD, `Join`, or averaging by hand."""

    def __init__(self) -> None:
        self.reason: str | None = None  # why they are no longer compared
        self.since = 0
        # Ranks whose weights the script has set to the same values between two steps.
        self.averaged_ranks: set[int] = set()
        # Each rank keeps the gradients of its own part of the parameters, as in ZeRO by hand.
        self.splits_updates = False

    def see(self, step: AlignedStep) -> None:
        steps = {rank: own.event for rank, own in step.ranks.items()}
        if step.number == 1:
            self.splits_updates = _have_disjoint_gradients(step)
        if self.reason is None:
            self.since = step.number
            if any(event.local_sgd for event in steps.values()):
                self.reason = "under local SGD they are meant to differ"
            elif reason := next((e.unsettled for e in steps.values() if e.unsettled), None):
                self.reason = reason
            elif len({event.joins for event in steps.values()}) > 1:
                self.reason = "after Join, the ranks have taken different numbers of steps"
        edits = {rank: e.edited for rank, e in steps.items() if e.edited and not e.restored}
        edited_alike = len(edits) == len(steps) and min(Counter(edits.values()).values()) > 1
        # Replicas that clamp their weights also edit them alike, but share their gradients.
        if edited_alike and step.have_unequal_gradients(steps):
            self.averaged_ranks.update(steps)


def _have_disjoint_gradients(step: AlignedStep) -> bool:
    marks = [one for own in step.ranks.values() if (one := own.gradients) is not None]
    if len(marks) < 2 or len(set(map(len, marks))) > 1:
        return False
    has_gradient = np.array(marks) != 0
    return bool(has_gradient.any(1).all() and has_gradient.sum(0).max() == 1)
