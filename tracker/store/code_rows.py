"""Turns the events of a run's code and environment into rows."""

from collections.abc import Iterator

from tracker.runners.probe import events
from tracker.store import schema
from tracker.store.connection import Row


def code_rows(event: events.CodeEvent) -> Iterator[tuple[schema.Table, Row]]:
    match event:
        case events.SourcesEvent():
            for file in event.files:
                yield schema.SOURCES, file.as_dict()
        case events.DiffEvent():
            yield schema.DIFFS, {"git_commit": event.commit}
            for file in event.files:
                row = {"path": file.path, "diff": file.text, "note": file.note}
                yield schema.DIFFS, {"git_commit": event.commit, **row}
        case events.EnvironmentEvent():
            for key, value in event.values.items():
                yield schema.ENVIRONMENT, {"key": key, "value": value}
            for package in event.packages:
                yield schema.PACKAGES, package._asdict()
