"""Turns the events of one run's logs into rows of the bulk tables."""

import binascii
import contextlib
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tracker.analysis.step_count import Holdings, StepCount, holdings, model_name
from tracker.runners.probe.events import Event
from tracker.store.ledger import digest
from tracker.store.loader import Loader, Row

# `events.data` is left empty for these, which are most of a log.
_FREQUENT = frozenset(
    [
        "baseline",
        "collectives",
        "console",
        "heartbeat",
        "media",
        "metrics",
        "overflow",
        "parameters",
        "sketch",
        "step",
        "system",
    ]
)
_ENVELOPE = ("type", "time")
_PER_TENSOR = ("tensors", "untouched")  # of a checkpoint, on every rank
_STEP_FIELDS = ("step", "loss", "grad_norm", "overflow", "lr", "scale", "seconds")
_PARAMETER_FIELDS = ("model", "shape", "dtype", "module", "optimizer", "full_shape", "offset")
_MOST_REMEMBERED = 500_000


@dataclass
class Cursor:
    """A row of `internal.logs`: how far a log has been read, and what later events depend on."""

    run_id: str
    log: str
    position: int = 0
    attempt: int = 0
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    names: str | None = None  # the parameters that its arrays now stand for
    width: int = 0  # how many they are
    tables: int = 0  # `parameters` events so far
    lines: int = 0  # console lines so far
    saves: int = 0  # `saved` and `renamed` events so far
    count: dict[str, Any] = field(default_factory=dict)  # the fields of its `StepCount`
    holdings: Holdings = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("count", "holdings"):  # DuckDB gives JSON as text
            if not isinstance(stored := getattr(self, name), dict):
                setattr(self, name, json.loads(stored or "{}"))


@dataclass
class Known:
    """What a run has stored already, so that replicas share one copy of it."""

    names: set[str] = field(default_factory=set)
    # Forgetting a list is harmless: it is stored again under a new number.
    lists: dict[str, int] = field(default_factory=dict)
    next_list: int = 0
    # With its digest and its holdings: comparing is cheaper than working them out.
    last_table: tuple[list[Row], str, Holdings] | None = None


class EventRows:
    def __init__(self, cursor: Cursor, known: Known, loader: Loader) -> None:
        self._cursor = cursor
        self._known = known
        self._loader = loader
        self._count = StepCount(**cursor.count)
        cursor.count = vars(self._count)  # the same dict, so the cursor stays current

    def see(self, event: Event) -> None:
        kind = str(event["type"])
        if handler := _HANDLERS.get(kind):
            # An event whose fields make no sense still gets its row in `events`.
            with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
                handler(self, event)
        row: Row = {"type": kind}
        if kind not in _FREQUENT:
            row["data"] = _without(event, *_ENVELOPE, *_PER_TENSOR)
        self._add("events", event, row)

    def _add(self, table: str, event: Event, row: Row) -> None:
        cursor = self._cursor
        row.update(
            run_id=cursor.run_id, attempt=cursor.attempt, rank=cursor.rank, time=event["time"]
        )
        self._loader.add(table, row)

    def process(self, event: Event) -> None:
        cursor = self._cursor
        cursor.attempt, cursor.rank = event.get("attempt", 0), event.get("rank")
        cursor.host, cursor.pid = event.get("host"), event.get("pid")

    def parameters(self, event: Event) -> None:
        cursor, known, rows = self._cursor, self._known, event["rows"]
        if not known.last_table or known.last_table[0] != rows:
            held = holdings((row.get("optimizer"), row["model"], row["name"]) for row in rows)
            known.last_table = rows, digest(json.dumps(rows).encode()), held
        (_, cursor.names, cursor.holdings), cursor.width = known.last_table, len(rows)
        cursor.tables += 1
        self._add("parameter_tables", event, {"version": cursor.tables, "names": cursor.names})
        if cursor.names in known.names:
            return
        known.names.add(cursor.names)
        for position, row in enumerate(rows):
            stored = _only(row, *_PARAMETER_FIELDS)
            stored.update(run_id=cursor.run_id, names=cursor.names, position=position)
            stored.update(parameter=row["name"], trainable=row.get("trainable", True))
            if "mesh" in row:
                stored["placements"] = [axis["placement"] for axis in row["mesh"]]
            self._loader.add("parameters", stored)

    def step(self, event: Event) -> None:
        row = _only(event, "digest", *_STEP_FIELDS)
        if event["step"]:
            self._count.see(event)
            held = self._cursor.holdings
            row["model"] = model_name(held, event.get("optimizers", (0,)))
            if isinstance(losses := event.get("losses"), dict):
                row["losses"] = {model_name(held, [int(n)]) or n: one for n, one in losses.items()}
        row["attempt_step"] = self._count.steps
        with contextlib.suppress(KeyError, TypeError, ValueError, struct.error):
            row["list"] = self._checksum_list(event)
        self._add("steps", event, row)

    def _checksum_list(self, event: Event) -> int:
        cursor, known = self._cursor, self._known
        digests, norms = event["digests"], event["norms"]
        content = digest(f"{event['step']} {cursor.names} {digests} {norms}".encode())
        if content not in known.lists:
            # These fail where damage took the `parameters` event that names the values.
            row = {
                "digests": struct.unpack(f"<{cursor.width}Q", binascii.a2b_base64(digests)),
                "norms": struct.unpack(f"<{cursor.width}I", binascii.a2b_base64(norms)),
                "run_id": cursor.run_id,
                "list": known.next_list,
                "step": event["step"],
                "names": cursor.names,
                "content": content,
            }
            self._loader.add("checksum_lists", row)
            if len(known.lists) >= _MOST_REMEMBERED:
                known.lists.clear()
            known.lists[content] = known.next_list
            known.next_list += 1
        return known.lists[content]

    def metrics(self, event: Event) -> None:
        shared = _only(event, "step", "train_step", "source") | self._at(event.get("train_step"))
        self._values("metrics", event, shared)

    def _at(self, update: Any) -> Row:
        return {"attempt_step": self._count.at(update)} if isinstance(update, int) else {}

    def system(self, event: Event) -> None:
        process = {"host": self._cursor.host, "pid": event.get("pid", self._cursor.pid)}
        self._values("system", event, process)

    def _values(self, table: str, event: Event, shared: Row) -> None:
        for key, value in event["values"].items():
            self._add(table, event, {"key": key, "value": value, **shared})

    def collectives(self, event: Event) -> None:
        for entry in event["entries"]:
            row = _only(entry, "step", "seq", "op", "peer") | self._at(entry.get("step"))
            self._add("collectives", event, row | {"process_group": entry.get("group")})

    def console(self, event: Event) -> None:
        shared = _only(event, "stream", "train_step") | self._at(event.get("train_step"))
        for line in event["lines"]:
            self._cursor.lines += 1
            self._add("console", event, {"number": self._cursor.lines, "line": line, **shared})

    def media(self, event: Event) -> None:
        row = _only(event, "step", "train_step", "key", "kind")
        data = _without(event, *_ENVELOPE, *row)
        self._add("media", event, row | {"data": data} | self._at(event.get("train_step")))

    def saved(self, event: Event) -> None:
        row = _only(event, "step", "path", "bytes") | self._at(event.get("step"))
        if event["type"] == "renamed":
            row["renamed_to"] = event["to"]
        self._cursor.saves += 1
        self._add("checkpoints", event, row | {"number": self._cursor.saves})


_HANDLERS: dict[str, Callable[[EventRows, Event], None]] = {
    "process": EventRows.process,
    "parameters": EventRows.parameters,
    "baseline": EventRows.step,
    "step": EventRows.step,
    "metrics": EventRows.metrics,
    "system": EventRows.system,
    "collectives": EventRows.collectives,
    "console": EventRows.console,
    "media": EventRows.media,
    "saved": EventRows.saved,
    "renamed": EventRows.saved,
}


def _only(fields: dict[str, Any], *keys: str) -> Row:
    return {key: fields[key] for key in keys if key in fields}


def _without(fields: dict[str, Any], *keys: str) -> Row:
    return {key: value for key, value in fields.items() if key not in keys}
