"""What earlier imports put in a run, so that the next one adds only what is new."""

from collections import Counter
from typing import Any

from tracker.analysis.description import Description
from tracker.logs.folder import RunFolder
from tracker.logs.reader import all_events
from tracker.runners.probe.events import Event

ROLE = "import"
_CONTENT = ("text", "edges", "counts", "file")


class Earlier:
    """Values are counted, not merely remembered: a source may hold the same one twice."""

    def __init__(self, run: RunFolder) -> None:
        self.description = Description()  # as imported, without the user's own edits
        self.exit_code: int | None = None
        self._values: Counter[int] = Counter()
        logs = [log for log in run.logs() if log.name.startswith(f"{ROLE}-")]
        self.exists = bool(logs)
        for log in sorted(logs, key=lambda log: next(all_events(log), {}).get("time", 0)):
            for event in all_events(log):
                self._see(event)

    def _see(self, event: Event) -> None:
        if event["type"] == "metrics":
            step = event.get("step")
            self._values.update(_mark(step, k, float(v)) for k, v in event["values"].items())
        elif event["type"] == "media":
            self._values[_mark(event.get("step"), event["key"], content(event))] += 1
        elif event["type"] in ("run", "update"):
            self.description = self.description.after(event)
        elif event["type"] == "exit":
            self.exit_code = event.get("code")

    def take(self, step: int | None, key: str, value: Any) -> bool:
        """Whether the run already has this value. Each one that it has answers for one."""
        if not self.exists or not self._values[mark := _mark(step, key, value)]:
            return False
        self._values[mark] -= 1
        return True

    @property
    def untaken(self) -> int:
        return self._values.total()


def content(media: dict[str, Any]) -> list[Any]:
    return [media.get(field) for field in _CONTENT]


def _mark(step: int | None, key: str, value: Any) -> int:
    # Of the text, since NaN equals nothing and Python hashes -1 as it does -2.
    return hash(repr((step, key, value)))
