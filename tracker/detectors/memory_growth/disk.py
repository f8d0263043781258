"""Checkpoints that are all kept, on a disk that has room for few more."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import pairwise, takewhile
from statistics import median

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import Attempt, Process
from tracker.detectors.base import Detector
from tracker.detectors.memory_growth.kind import MEMORY_GROWTH
from tracker.runners.probe.events import DiskEvent, Event

MIN_SAVES, MAX_SAVES = 3, 32
HORIZON = 10  # times the saves that have piled up
FEW_LEFT = 2  # saves
MAX_ROTATION = 10  # a script that keeps more than these is taken to keep all


class DiskGrowth(Detector):
    KINDS = (MEMORY_GROWTH,)
    EVENTS = (DiskEvent,)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._saves: dict[int, deque[DiskEvent]] = defaultdict(lambda: deque(maxlen=MAX_SAVES))

    def see_event(self, process: Process, event: Event) -> None:
        assert isinstance(event, DiskEvent)
        if process.rank is not None:
            self._saves[process.rank].append(event)

    def findings(self, now: float) -> Iterator[Finding]:
        found = (_finding(rank, list(saves)) for rank, saves in sorted(self._saves.items()))
        yield from sorted(filter(None, found), key=lambda one: one.evidence["saves_left"])[:1]


def _finding(rank: int, saves: list[DiskEvent]) -> Finding | None:
    newest_first = reversed(list(pairwise(saves)))
    piled = list(takewhile(lambda pair: pair[1].kept > pair[0].kept, newest_first))
    count = len(piled) + 1
    if count < MIN_SAVES:
        return None
    first, last = piled[-1][0], saves[-1]
    own = median(new.kept - old.kept for old, new in piled)
    # Other ranks, and the files that go with a checkpoint, take room too.
    each = max(own, min(old.free - new.free for old, new in piled))
    left = int(last.free // each)
    if left > HORIZON * count:
        return None
    end = last.step + round((left + 1) * (last.step - first.step) / len(piled))
    is_alarm = left <= FEW_LEFT or (count > MAX_ROTATION and left <= count)
    return Finding(
        MEMORY_GROWTH.name,
        Severity.WARNING if is_alarm else Severity.INFO,
        summary=f"Checkpoints will fill the disk of {last.folder} near step {phrases.step(end)}. "
        f"Each takes {phrases.size(each)}, none of the last {count} was deleted, and "
        f"{phrases.size(last.free)} are free.",
        advice="Keep only the last few checkpoints, save less often, or save to a larger disk.",
        step=first.step,
        ranks=(rank,),
        evidence={"memory": "disk", "bytes_per_save": round(each), "saves_left": left},
        key="disk",
    )
