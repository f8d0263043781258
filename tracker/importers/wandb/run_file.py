"""What one `.wandb` file says of its run, apart from the logged values."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracker.errors import UsageError
from tracker.importers.text import as_json
from tracker.importers.wandb import messages
from tracker.importers.wandb.framing import Records
from tracker.runners.probe.instruments.script.values import number, whole_number

_INTERRUPTED = 255  # the code that the client reports after Ctrl-C


@dataclass
class RunFile:
    """One `init` of a run, up to its `finish`."""

    path: Path
    run: Any = None  # its last `Run` message
    environment: Any = field(default_factory=lambda: messages.message_class("Environment")())
    config: dict[str, Any] = field(default_factory=dict)
    records: int = 0  # so that a later pass stops where this one did
    is_torn: bool = False
    started: float = 0
    last_logged: float = 0
    ended: float = 0
    exit_code: int | None = None
    first_step: int | None = None
    last_step: int | None = None

    @property
    def files(self) -> Path:
        return self.path.resolve().parent / "files"


def read(path: Path) -> RunFile:
    found, records = RunFile(path), Records(path)
    parse = messages.message_class("Outline").FromString
    first = last = None
    with messages.refusing(path):
        for found.records, data in enumerate(records, 1):
            for kind, message in parse(data).ListFields():
                if kind.name == "history":
                    first, last = first or message, message
                else:
                    _see(found, kind.name, message)
        found.config = as_json({k: v for k, v in found.config.items() if k != "_wandb"})
        if first and last:
            found.first_step, _ = _position(first)
            found.last_step, found.last_logged = _position(last)
    found.is_torn = records.is_torn
    if found.run is None and first:
        raise UsageError(f"{path} has values, but does not say of which run.")
    return found


def _see(found: RunFile, kind: str, message: Any) -> None:
    match kind:
        case "run":
            found.run, found.started = message, found.started or messages.seconds(message.started)
            _see(found, "config", message.config)
        case "config":
            messages.apply(message.updates, found.config)
            for *parents, name in map(messages.path_of, message.removals):
                place: Any = found.config
                for parent in parents:
                    place = place.get(parent) if isinstance(place, dict) else None
                if isinstance(place, dict):
                    place.pop(name, None)
        case "environment":
            found.environment.MergeFrom(message)
            if message.arguments:
                found.environment.arguments[:] = message.arguments
        case "exit":
            found.exit_code = -2 if message.code == _INTERRUPTED else message.code
            # A resumed run's time includes that of its earlier files.
            duration = max(message.seconds, message.milliseconds / 1000)
            found.ended = min(found.started + duration, found.path.stat().st_mtime)


def _position(row: bytes) -> tuple[int | None, float]:
    values = messages.apply(messages.message_class("History").FromString(row).items, {})
    return whole_number(values.get("_step")), number(values.get("_timestamp")) or 0
