"""Places an attempt's steps in the job's own count, which carries on over a restart."""

from collections.abc import Sequence

from tracker.analysis.run_history import content_key
from tracker.analysis.step_columns import StepColumns
from tracker.analysis.step_count import StepCount
from tracker.runners.probe.events import (
    BaselineEvent,
    CheckpointEvent,
    LoadedEvent,
    RenamedEvent,
    ResumedEvent,
    SavedEvent,
    StepEvent,
)

# Ranks count alike, but for one that also trains a model of its own: usually rank 0.
_RANKS_FOLLOWED = 2
_MAX_STEPS = 1 << 20
_MAX_CHECKPOINTS = 4096


class _Updates:
    """One rank's past updates: the step and the weights' digest of each."""

    def __init__(self, count: StepCount) -> None:
        self.count = count
        self.baseline: int | None = None
        self._columns = StepColumns(3, _MAX_STEPS)  # the update, the step and the digest
        self._found: tuple[object, list[int]] = None, []  # since it is asked again at each pass

    def see(self, event: StepEvent) -> None:
        digest = None if event.digest is None else hash(event.digest)
        if isinstance(event, BaselineEvent):
            self.baseline = digest
            return
        self._columns.append((self.count.updates, self.count.steps, digest or 0))

    def step(self, update: int) -> int:
        if update >= self.count.updates or (row := self._columns.nearest(update)) is None:
            return self.count.at(update)
        known, step, _ = row
        if update < known:  # before all that is remembered
            return update * step // max(1, known)
        return step + update - known

    def steps_with(self, digest: int) -> list[int]:
        if self._found[0] != (asked := (digest, self.count.updates)):
            found = (steps[digests == digest] for _, steps, digests in self._columns.blocks())
            self._found = asked, [int(step) for steps in found for step in steps]
        return [0] * (digest == self.baseline) + self._found[1]


def _checkpoint_keys(event: CheckpointEvent) -> list[object]:
    """A checkpoint is recognised by its path, or by its content if it has been copied."""
    return [event.path, content_key(event)] if event.tensors else [event.path]


class JobSteps:
    """Of one attempt."""

    def __init__(self) -> None:
        self.start = 0  # the job's steps before it; see `place`
        self._ranks: dict[int, _Updates] = {}
        self._recorded: dict[int, int] = {}  # by rank, the start that its log gives
        self._saved: dict[object, int] = {}  # the update, by a checkpoint's path and its content
        self._loaded: list[object] = []

    def __call__(self, update: int) -> int:
        """The job's step, given a rank's own number for it."""
        followed = (past for _, past in sorted(self._ranks.items()) if past.count.steps)
        lead = min(followed, key=lambda past: past.count.updates - past.count.steps, default=None)
        return self.start + (lead.step(update) if lead else update)

    def see_step(self, rank: int, count: StepCount, event: StepEvent) -> None:
        if count.start is not None:
            self._recorded[rank] = count.start
        if event.step <= 1 and rank not in self._ranks:
            self._ranks[rank] = _Updates(count)
            self._ranks = dict(sorted(self._ranks.items())[:_RANKS_FOLLOWED])
        if (past := self._ranks.get(rank)) and past.count is count:
            past.see(event)

    def see_checkpoint(self, event: CheckpointEvent | RenamedEvent | ResumedEvent) -> None:
        match event:
            case SavedEvent():
                self._remember(_checkpoint_keys(event), event.step)
            case RenamedEvent():
                self._remember([event.to], event.step)
            case LoadedEvent(step=0):
                self._loaded = [*self._loaded[-_MAX_CHECKPOINTS:], *_checkpoint_keys(event)]
            case ResumedEvent(elsewhere=True, step=1):  # it filled a teacher, say
                self._loaded = []

    def update_saved_as(self, load: LoadedEvent) -> int | None:
        """After which update this attempt saved those very tensors."""
        return self._saved.get(content_key(load)) if load.tensors else None

    def _remember(self, keys: list[object], update: int) -> None:
        for key in keys:
            self._saved.pop(key, None)
            self._saved[key] = update
        while len(self._saved) > _MAX_CHECKPOINTS:
            del self._saved[next(iter(self._saved))]

    def place(self, earlier: Sequence["JobSteps"]) -> None:
        """Find where it began. `earlier` attempts have been placed, and come oldest first.

        The weights know best: SGD keeps no count, and Adam's misses the steps that were skipped.
        """
        recorded = self._recorded[min(self._recorded)] if self._recorded else None
        for attempt in reversed(earlier):
            if alike := self._same_weights(attempt):
                saved = set(map(attempt, attempt._saved.values())) if len(alike) > 1 else set()
                likely = [recorded, attempt.start, *sorted(saved.intersection(alike))[-1:]]
                found = next((step for step in likely if step in alike), None)
                self.start = (alike[-1] if found is None else found) or recorded or 0
                return
        saves = ((one, key) for key in reversed(self._loaded) for one in reversed(earlier))
        loaded = (one(one._saved[key]) for one, key in saves if key in one._saved)
        self.start = next(loaded, 0) if recorded is None else recorded

    def _same_weights(self, earlier: "JobSteps") -> list[int]:
        """The job's steps at which that attempt had the weights that this one starts with."""
        for rank, past in self._ranks.items():
            if past.baseline is not None and (before := earlier._ranks.get(rank)):
                return [earlier.start + step for step in before.steps_with(past.baseline)]
        return []
