"""What a run has values of, and which part of them to draw against what."""

from dataclasses import dataclass
from enum import StrEnum

from tracker.analysis.assessment import Assessment
from tracker.store import assessment_rows, kept
from tracker.store.connection import literal
from tracker.store.schema import METRICS, STEPS
from tracker.store.store import Store

STEP_COLUMNS = ("loss", "grad_norm", "lr", "loss_scale", "step_time")
_NAMED = (f"{one.stored_name} AS {one.name}" for one in STEPS.public if one.name in STEP_COLUMNS)
_STEP_VALUES = f"(SELECT run_id, {', '.join(_NAMED)} FROM {STEPS.all_rows} WHERE step > 0)"

Window = tuple[float, float]


class Source(StrEnum):
    STEPS = "steps"
    METRICS = "metrics"
    SYSTEM = "system"


@dataclass(frozen=True, order=True)
class Quantity:
    """A column of `steps`, or a key of `metrics` or `system`."""

    source: Source
    key: str

    def __str__(self) -> str:
        return f"{self.source}:{self.key}"


@dataclass(frozen=True)
class Scope:
    """The part of one run to draw."""

    run_id: str
    attempt: int | None = None  # None is all of them
    window: Window | None = None
    by_time: bool = False
    by_model: bool = False  # where models take turns, each has a loss of its own
    x_key: str | None = None  # the logged metric that is the x axis, in place of the step
    x_sync: bool = True  # a step without that metric takes its last value


@dataclass(frozen=True)
class Series:
    """One quantity of one run."""

    scope: Scope
    quantity: Quantity

    @property
    def by_time(self) -> bool:
        return self.scope.by_time or self.quantity.source is Source.SYSTEM


def quantities(store: Store, run_ids: list[str], source: Source) -> list[Quantity]:
    """What any of these runs has values of."""
    found = {one for own in quantities_by_run(store, run_ids, source).values() for one in own}
    if source is Source.STEPS:
        return sorted(found, key=lambda quantity: STEP_COLUMNS.index(quantity.key))
    return sorted(found)


def quantities_by_run(
    store: Store, run_ids: list[str], source: Source
) -> dict[str, list[Quantity]]:
    ids = ", ".join(map(literal, run_ids))
    keys = "list(DISTINCT key)"
    if source is Source.STEPS:
        keys = f"[{', '.join(f'if(count({c}) > 0, {c!r}, NULL)' for c in STEP_COLUMNS)}]"
    # Not the views of these two, which join every row to its attempt.
    table = {Source.STEPS: _STEP_VALUES, Source.METRICS: METRICS.all_rows}.get(source, source)
    query = f"SELECT run_id, {keys} AS keys FROM {table} WHERE run_id IN ({ids}) GROUP BY 1"
    return {
        row["run_id"]: [Quantity(source, key) for key in row["keys"] if key is not None]
        for row in (kept.rows(store, run_ids, query) if run_ids else [])
    }


def assessments(store: Store, run_ids: list[str]) -> list[Assessment]:
    """In the order given, from one query."""
    ids = ", ".join(map(literal, run_ids))
    rows = store.rows(f"SELECT run_id, json FROM internal.assessments WHERE run_id IN ({ids})")
    stored = {row["run_id"]: row["json"] for row in rows}
    return [assessment_rows.unpack(stored[run_id]) for run_id in run_ids if run_id in stored]


def last_values(store: Store, run_ids: list[str], key: str) -> dict[str, float]:
    """By run, what `Store.last_metrics` has for one key."""
    rows = store.rows(
        "SELECT run_id, arg_max(value, (attempt, step, -rank, time)) AS value FROM metrics "
        f"WHERE run_id IN ({', '.join(map(literal, run_ids))}) AND key = ? GROUP BY run_id",
        [key],
    )
    return {row["run_id"]: row["value"] for row in rows}
