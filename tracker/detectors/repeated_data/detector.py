"""Hands each epoch to the checks of its order, its workers and the ranks' shards."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace

from tracker.analysis.findings import Finding
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.topology.inference import Topology
from tracker.detectors.base import TopologyDetector
from tracker.detectors.repeated_data.epoch import Epoch
from tracker.detectors.repeated_data.kind import REPEATED_DATA
from tracker.detectors.repeated_data.order import Orders, repeated_order
from tracker.detectors.repeated_data.shards import overlapping_shards
from tracker.detectors.repeated_data.workers import repeating_workers
from tracker.runners.probe.events import EpochEvent, Event

MAX_OPEN = 64  # epochs that some ranks have yet to report
TOPOLOGY_STEPS = 4  # by which it is known which ranks split the data

# Equal on the ranks for one epoch of one loader: its first step, and its place among those of it.
_Place = tuple[int, int]


class RepeatedData(TopologyDetector):
    KINDS = (REPEATED_DATA,)
    EVENTS = (EpochEvent,)

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._orders: dict[int, Orders] = defaultdict(Orders)
        self._workers: dict[int, Finding] = {}  # by rank
        self._open: dict[_Place, dict[int, Epoch]] = {}
        self._first_steps: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=MAX_OPEN))
        self._shards: Finding | None = None
        self._step = 0

    def see_event(self, process: Process, event: Event) -> None:
        assert isinstance(event, EpochEvent)
        if (rank := process.rank) is None or not event.steps:
            return
        epoch = Epoch(event)
        self._orders[rank].add(epoch)
        if found := _graver(self._workers.get(rank), repeating_workers(epoch)):
            self._workers[rank] = found
        if self.attempt.world_size > 1:
            place = epoch.step, self._first_steps[rank].count(epoch.step)
            self._first_steps[rank].append(epoch.step)
            self._open.setdefault(place, {})[rank] = epoch

    def see_step(self, step: AlignedStep) -> None:
        self._step = step.number
        if self._open and step.number >= TOPOLOGY_STEPS:
            # Only epochs that every rank has begun: one log may have been read far ahead.
            begun = sorted(place for place in self._open if place[0] <= step.number)
            for age, place in enumerate(reversed(begun)):
                if age >= MAX_OPEN or len(self._open[place]) == self.attempt.world_size:
                    self._compare(self._open.pop(place))

    def _compare(self, epochs: dict[int, Epoch]) -> None:
        groups = self.topology.data_parallel_groups()
        shares = ({rank: epochs[rank] for rank in group if rank in epochs} for group in groups)
        found = [one for own in shares if len(own) > 1 and (one := overlapping_shards(own))]
        if found:
            ranks = {rank for one in found for rank in one.ranks}
            self._shards = _graver(self._shards, replace(found[0], ranks=tuple(sorted(ranks))))

    def findings(self, now: float) -> Iterator[Finding]:
        for place in list(self._open):
            has_all = len(self._open[place]) == self.attempt.world_size
            if self.attempt.run.over or (has_all and self._step >= max(place[0], TOPOLOGY_STEPS)):
                self._compare(self._open.pop(place))
        order = repeated_order(self._orders)
        if order:
            yield order
        if self._workers:
            first = min((self._workers[rank] for rank in sorted(self._workers)), key=_gravity)
            ranks = (rank for rank, one in self._workers.items() if one.severity is first.severity)
            yield replace(first, ranks=tuple(sorted(ranks)))
        # Ranks that miss `set_epoch` while others get it shuffle differently from then on.
        if (shards := self._shards) and not (order and order.step == shards.step):
            yield shards


def _gravity(finding: Finding) -> tuple[int, int]:
    return finding.severity.order, finding.step or 0


def _graver(*findings: Finding | None) -> Finding | None:
    return min(filter(None, findings), key=_gravity, default=None)
