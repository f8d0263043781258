"""What the ranks' communication shows of their layout."""

import math
from collections import defaultdict
from collections.abc import Set

from tracker.runners.probe.events import Event

_EVERY_STEP = (2, 3)  # all their calls are logged, and none of them is the job's setup
_MAX_LOGGED_VALUES = 8  # a loss or a few metrics, reduced for a log
_MAX_SIZES = 1024
_INSTRUMENTS = frozenset({"collectives", "calls", "groups"})


class Traffic:
    def __init__(self) -> None:
        self.connected: set[int] = set()  # ranks that are in a process group with others
        self.heard: set[int] = set()  # ranks whose collectives have been recorded
        self.exchanging: set[int] = set()  # ranks that use all-to-all, as experts do
        self._lines: dict[int, set[int]] = {}  # ranks linked by sends and receives
        self._busy: set[int] = set()  # ranks that send more than metrics, or whose calls are unseen
        self._sizes: dict[int, set[int]] = defaultdict(set)  # of what each sent after its setup

    def see(self, rank: int, event: Event) -> None:
        match event["type"]:
            case "group" if len(event["ranks"]) > 1:
                self.connected.add(rank)
            case "call":
                self._weigh(rank, event)
            case "collectives":
                self._see_entries(rank, event.get("entries", ()))
            case "instrument_failed" if event["instrument"] in _INSTRUMENTS:
                self._busy.add(rank)
            case "switched_off" if not _INSTRUMENTS.isdisjoint(event["instruments"]):
                self._busy.add(rank)

    def _see_entries(self, rank: int, entries: list[Event]) -> None:
        for entry in entries:
            self._weigh(rank, entry)
            if entry.get("step"):
                self.heard.add(rank)
            if entry["op"].replace("_", "").startswith("alltoall"):
                self.exchanging.add(rank)
            elif (peer := entry.get("peer")) is not None and peer not in self.pipeline(rank):
                line = self.pipeline(rank) | self.pipeline(peer)
                self._lines.update(dict.fromkeys(line, line))

    def _weigh(self, rank: int, call: Event) -> None:
        step = call.get("step") or 0
        if rank in self._busy or step < _EVERY_STEP[0] or "barrier" in call["op"]:
            return
        size = math.prod(call["shape"]) if "shape" in call else math.inf
        if step in _EVERY_STEP and (size > _MAX_LOGGED_VALUES or "peer" in call):
            self._busy.add(rank)
        elif size < math.inf and len(self._sizes[rank]) < _MAX_SIZES:
            self._sizes[rank].add(int(size))

    def shares_work(self, rank: int, weights: Set[int]) -> bool:
        """Whether it may have sent activations, gradients or weights, which have these sizes."""
        if rank in self._busy or rank in self.exchanging or rank in self._lines:
            return True
        return not weights.isdisjoint(self._sizes.get(rank, ()))

    def pipeline(self, rank: int) -> set[int]:
        return self._lines.get(rank) or {rank}

    @property
    def version(self) -> tuple[int, ...]:
        lines = sum(map(len, self._lines.values()))
        sent = len(self._busy), sum(map(len, self._sizes.values()))
        return len(self.connected), len(self.heard), len(self.exchanging), lines, *sent
