"""Which save holds given tensors, and which runs loaded each other's checkpoints."""

from dataclasses import dataclass

from tracker.store.connection import literal
from tracker.store.store import Store
from tracker.store.views import SAVES


@dataclass(frozen=True)
class Save:
    run_id: str
    attempt: int
    rank: int | None  # None for a driver, and for the folder that all ranks wrote
    train_step: int
    step: int  # the job's
    time: float
    path: str
    bytes: int | None
    digest: str | None  # of all its tensors
    tensors: int
    missing: list[str]  # the keys of those that the file in question lacks


@dataclass(frozen=True)
class Load:
    """A row of the view `lineage`, with the runs' names."""

    run_id: str
    name: str
    attempt: int
    train_step: int
    step: int
    path: str
    source_run_id: str | None
    source_name: str | None
    source_attempt: int | None
    source_step: int | None
    source_train_step: int | None
    source_path: str | None

    @property
    def when_text(self) -> str:
        when = f"after step {self.step}" if self.train_step else "at the start"
        return f"{when} of attempt {self.attempt}" if self.attempt else when

    @property
    def source_text(self) -> str:
        """What follows its path in a sentence."""
        source = f"run {self.source_name} ({self.source_run_id})"
        return f", which {source} saved at step {self.source_step}" if self.source_run_id else ""


def _compared(where: str) -> str:
    """Each rank of a distributed save lists its own shards and buffers: one equal will do."""
    return f"""
    WITH held AS (
        SELECT unnest(string_split($digests, ','))::UBIGINT AS one
    ), tensors AS (
        SELECT run_id, attempt, if(bytes IS NULL, NULL, rank) AS rank, train_step, job_step AS step,
            path, bytes, if(bytes IS NULL, 0, number) AS number, time, digest,
            unnest(keys) AS key, unnest(digests) AS one
        FROM ({SAVES}) WHERE {where}
    ), compared AS (
        SELECT * EXCLUDE (time, digest, one), max(time) AS time, min(digest) AS digest,
            bool_or(one IN (FROM held)) AS is_held, max(one) > 0 AS is_telling
        FROM tensors GROUP BY ALL
    )
    SELECT run_id, attempt, rank, train_step, step, epoch(max(time)) AS time, path, bytes,
        min(digest) AS digest, count(*) AS tensors,
        coalesce(list(key ORDER BY key) FILTER (NOT is_held), []) AS missing
    FROM compared GROUP BY run_id, attempt, rank, train_step, step, path, bytes, number"""


def closest_saves(store: Store, digests: set[int], path: str) -> list[Save]:
    """The saves that share most with these tensors, and any under this path. The best is first."""
    rows = store.rows(
        f"""{_compared("true")}
        HAVING bool_or(is_held AND is_telling) OR path = $path
        QUALIFY path = $path OR 100 >= row_number() OVER (ORDER BY len(missing), tensors DESC)
        ORDER BY missing = [] DESC, tensors - len(missing) DESC, path = $path DESC, time DESC""",
        {"digests": _text(digests), "path": path},
    )
    return [Save(**row) for row in rows]


def saves_beside(store: Store, save: Save, digests: set[int]) -> list[Save]:
    """Those of the same step, with what these tensors lack of each."""
    where = f"run_id = {literal(save.run_id)} AND attempt = $attempt AND train_step = $step"
    rows = store.rows(
        f"{_compared(where)} ORDER BY path",
        {"digests": _text(digests), "attempt": save.attempt, "step": save.train_step},
    )
    return [Save(**row) for row in rows]


def _text(digests: set[int]) -> str:
    """DuckDB binds a long list of numbers slowly."""
    return ",".join(map(str, digests or {0}))


@dataclass(frozen=True)
class Lineage:
    loaded: list[Load]
    loaded_by: list[Load]


def of_run(store: Store, run_id: str) -> Lineage:
    """What a run loaded, and other runs' loads of what it saved."""
    rows = store.rows(
        f"""SELECT lineage.run_id, own.name, attempt, train_step, step, path, source_run_id,
            source.name AS source_name, source_attempt, source_step, source_train_step, source_path
        FROM lineage JOIN runs AS own USING (run_id)
            LEFT JOIN runs AS source ON source.run_id = source_run_id
        WHERE {literal(run_id)} IN (lineage.run_id, source_run_id) ORDER BY time, path"""
    )
    loads = [Load(**row) for row in rows]
    own = [load for load in loads if load.run_id == run_id]
    return Lineage(own, [load for load in loads if load.run_id != run_id])
