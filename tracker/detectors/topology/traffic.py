"""What the ranks' communication shows of their layout."""

from tracker.logs.reader import Event


class Traffic:
    def __init__(self) -> None:
        self.connected: set[int] = set()  # ranks that are in a process group with others
        self.heard: set[int] = set()  # ranks whose collectives have been recorded
        self.exchanging: set[int] = set()  # ranks that use all-to-all, as experts do
        self._lines: dict[int, set[int]] = {}  # ranks linked by sends and receives

    def see(self, rank: int, event: Event) -> None:
        if event["type"] == "group":
            if len(event["ranks"]) > 1:
                self.connected.add(rank)
            return
        for entry in event.get("entries", ()):
            if entry.get("step"):
                self.heard.add(rank)
            if entry["op"].replace("_", "").startswith("alltoall"):
                self.exchanging.add(rank)
            elif (peer := entry.get("peer")) is not None and peer not in self.pipeline(rank):
                line = self.pipeline(rank) | self.pipeline(peer)
                self._lines.update(dict.fromkeys(line, line))

    def pipeline(self, rank: int) -> set[int]:
        return self._lines.get(rank) or {rank}

    @property
    def version(self) -> tuple[int, ...]:
        lines = sum(map(len, self._lines.values()))
        return len(self.connected), len(self.heard), len(self.exchanging), lines
