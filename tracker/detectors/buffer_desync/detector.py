"""Reports the buffers that stay different between data-parallel ranks, unless they are meant to."""

import math
from collections.abc import Iterator
from weakref import WeakValueDictionary

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.majority import group_by
from tracker.analysis.silence import is_silenced, matches
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.steps import Ranks
from tracker.analysis.topology.inference import Topology
from tracker.detectors.base import FindingKind, TopologyDetector
from tracker.detectors.buffer_desync.comparison import BufferComparison, BufferTable, Track
from tracker.detectors.buffer_desync.roles import Role, role_of
from tracker.detectors.divergence import when_diverged, who_diverged
from tracker.runners.probe import events

BUFFER_DESYNC = FindingKind(
    "buffer_desync",
    meaning="Buffers that steer training, such as a codebook, differ between replicas.",
    remedy="All-reduce what a buffer is updated from, and broadcast one that is drawn at random.",
    causes=("stale_checkpoint", "inexact_resume"),
    needs_all="steps",
)
MIN_STEPS = 3
# A script may make them equal every so many steps, or after each epoch.
GRACE_STEPS, LONG_PERIOD, LONG_EPOCH = 256, 2048, 16_384
_MAX_SIZES = 1024

_IF_INTENDED = "If they are meant to differ, pass --shards."
_UPDATED = (
    "All-reduce the statistics before the update, and draw any random values on one rank and "
    "broadcast them."
)
_DRAWN = "Draw them from one seed on every rank, or broadcast them. Load them on every rank."
# Why it may be no fault, by `evidence["doubt"]`.
_DOUBTS = {
    "broadcast": "DDP overwrites them with the first rank's before each forward pass, so what the "
    "other ranks add is lost.",
    "batch": "They may be a state or a cache that follows each rank's own batch.",
    "unused": "Nothing shows that training depends on them.",
    "experts": "They may belong to each rank's own experts.",
    "exchanged": "The ranks exchange a tensor of their size, which may make them equal in between.",
    "periodic": "The script may yet make them equal, as after an epoch.",
}


class BufferDesync(TopologyDetector):
    KINDS = (BUFFER_DESYNC,)
    EVENTS = (events.CallEvent, events.CollectivesEvent)

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._tables: dict[int, BufferTable] = {}  # by rank
        self._distinct: WeakValueDictionary[str, BufferTable] = WeakValueDictionary()
        self._groups: dict[int, BufferComparison] = {}  # by their first rank
        self._exchanged: set[int] = set()  # the sizes of collectives after the job's setup

    def see_event(self, process: Process, event: events.Event) -> None:
        calls = event.entries if isinstance(event, events.CollectivesEvent) else [event]
        for call in calls if len(self._exchanged) < _MAX_SIZES else ():
            if isinstance(call, events.Collective) and call.step > 1 and call.shape is not None:
                self._exchanged.add(math.prod(call.shape))

    def see_step(self, step: AlignedStep) -> None:
        table = None
        for rank, own in step.ranks.items():
            if (rows := own.event.buffer_rows) is not None:
                if table is None or table.rows != rows:  # far quicker than `repr`
                    table = self._distinct.setdefault(repr(rows), BufferTable(rows))
                self._tables[rank] = table
        if not self._tables or not self.topology.replicas_should_match:
            return
        for ranks in self.topology.data_parallel_groups():
            holders = [rank for rank in ranks if rank in self._tables]
            if len(holders) < 2 or not all(rank in step.ranks for rank in holders):
                continue
            if (group := self._groups.get(ranks[0])) is None or group.ranks != ranks:
                group = self._groups[ranks[0]] = BufferComparison(ranks)
            steps = [(step.ranks[rank], self._tables[rank]) for rank in holders]
            for track in group.see(step.number, steps):
                # Weights that have diverged take the buffers with them, and are reported.
                has_drifted = bool(self.topology.arrays().diverged.any())
                has_drifted = has_drifted or bool(self.topology.diverged_without_detail)
                track.is_replica = not has_drifted and self._is_replicated(track.row, ranks)

    def _is_replicated(self, row: events.BufferRow, ranks: Ranks) -> bool:
        """Whether the nearest parameter is one that these ranks train together."""
        index = self.topology.tensors
        table = index.tables[ranks[0]]
        if not table.parameters:
            return False
        parameter = table.parameters[table.positions.get((row.model, row.beside or ""), 0)]
        splits = (a for a in parameter.mesh if not a.data_parallel and a.placement != "replicate")
        if parameter.local or any(len({*axis.ranks} & {*ranks}) > 1 for axis in splits):
            return False
        if parameter.ddp or any(axis.data_parallel for axis in parameter.mesh):
            return len(parameter.ddp or ranks) == len(ranks)
        found = [index.find(rank, parameter) for rank in ranks]
        tensors = [tensor for tensor in found if tensor is not None]
        return len(tensors) == len(ranks) and len({*self.topology.history.last[tensors]}) == 1

    def findings(self, now: float) -> Iterator[Finding]:
        doubts = {
            track: self._doubt(track, group)
            for group in self._groups.values()
            for track in group.tracks.values()
            if self._stays_apart(track) and not self._is_meant_to_differ(track)
        }
        if not doubts or not self._share_a_model():
            return
        faulty = {_owner(track) for track, doubt in doubts.items() if not doubt}
        by_doubt = group_by(doubts, lambda one: "" if _owner(one) in faulty else doubts[one])
        for doubt, tracks in by_doubt.items():
            tracks.sort(key=lambda one: (bool(doubts[one]), one.since))
            yield _finding(tracks, doubt)

    def _share_a_model(self) -> bool:
        """Ranks that merely began with the same weights may be independent trials."""
        topology = self.topology
        has_replicas = any(group.basis.is_certain for group in topology.groups.values())
        return has_replicas or bool(topology.declared_data_parallel())

    def _stays_apart(self, track: Track) -> bool:
        needed = MIN_STEPS if self.attempt.over else GRACE_STEPS
        return track.is_replica and track.steps_apart >= max(needed, 2 * track.longest + 1)

    def _is_meant_to_differ(self, track: Track) -> bool:
        run, name = self.attempt.run, track.row.name
        is_hidden = is_silenced(run, BUFFER_DESYNC.name, name)
        if is_hidden or matches(name, run.settings.shards or ()):
            return True
        role = role_of(track.row)
        is_own = track.is_resized or role is Role.PER_RANK or (role is Role.FIXED and track.changes)
        return bool(is_own) and not matches(name, run.settings.copies or ())

    def _doubt(self, track: Track, group: BufferComparison) -> str:
        row, role = track.row, role_of(track.row)
        if matches(row.name, self.attempt.run.settings.copies or ()):
            return ""
        if row.broadcast and track.changes:
            return "broadcast"
        if role is Role.UNKNOWN and not row.feeds_output:
            return "unused"
        if track.changed_alike and role is not Role.MASK:
            return ""
        if role is not Role.SHARED and track.changes and _may_follow_batch(track, role, group):
            return "batch"
        if not track.changes:
            return "experts" if group.ranks[0] in self.topology.traffic.uses_all_to_all else ""
        # A script may pack several into one tensor.
        apart = (one for one in group.tracks.values() if one.steps_apart)
        sizes = _size(track), sum(map(_size, apart)), sum(map(_size, group.tracks.values()))
        if not track.has_prior and not self._exchanged.isdisjoint(sizes):
            return "exchanged"
        is_first_epoch = 0 < group.epoch_began <= (track.since or 0)
        is_early = track.steps_apart <= (LONG_EPOCH if is_first_epoch else LONG_PERIOD)
        return "periodic" if is_early and track.changes > 1 and not self.attempt.over else ""


def _may_follow_batch(track: Track, role: Role, group: BufferComparison) -> bool:
    row = track.row
    if not group.batch_sizes.isdisjoint(row.shape[:2]):
        return True
    if role is Role.MASK:  # dropout draws one for each pass
        return 2 * track.changes >= track.readings
    return not row.persistent or (not group.batch_sizes and len(row.shape) > 1)


def _size(track: Track) -> int:
    return math.prod(track.row.shape)


def _owner(track: Track) -> tuple[str, str]:
    return track.row.model, track.row.name.rpartition(".")[0]


def _drawn_at_start(tracks: list[Track]) -> list[Track]:
    """Those that differ at the first reading, in a module whose buffers no step has changed."""
    updated = {_owner(track) for track in tracks if track.changes}
    return [track for track in tracks if track.since == 1 and _owner(track) not in updated]


def _finding(tracks: list[Track], doubt: str) -> Finding:
    drawn = _drawn_at_start(tracks)
    together = drawn or [track for track in tracks if track.since == tracks[0].since]
    first, step = together[0], 0 if drawn else tracks[0].since or 0
    names = tuple(dict.fromkeys(track.row.name for track in (*together, *tracks)))
    ranks, who = who_diverged(track.sides for track in together)
    when = when_diverged(step, step - 1 if first.last_equal is None else first.last_equal)
    why = "The weights are shared, so one model is trained on values that differ by rank."
    if first.changed_alike:
        why = f"Earlier steps changed them alike on every rank. {why}"
    advice = _UPDATED if any(track.changes > 1 for track in together) else _DRAWN
    return Finding(
        kind=BUFFER_DESYNC.name,
        severity=Severity.INFO if doubt else Severity.WARNING,
        summary=f"The buffers {who} {when}: {phrases.listed(names)}. {_DOUBTS.get(doubt, why)}",
        advice=f"Nothing, if that is intended. Otherwise: {advice}"
        if doubt
        else f"{advice} {_IF_INTENDED}",
        step=step,
        ranks=ranks,
        parameters=names,
        evidence={
            "doubt": doubt or None,
            "groups": list(first.sides[:8]),
            "last_equal_step": first.last_equal,
            "details": [f"They still differ at step {phrases.step(first.until)}."],
        },
        key=doubt,
    )
