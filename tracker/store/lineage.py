"""Which save holds given tensors, and which runs loaded each other's checkpoints."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from tracker.store import views
from tracker.store.connection import among, literal
from tracker.store.store import Store

_FILES_AT_ONCE = 32  # frozen weights pair each file with every save, which takes memory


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


def _compared(where: str, pairs: str) -> str:
    """Holds each of `$files` against the saves that `pairs` finds for it.

    Each rank of a distributed save lists its own shards and buffers: one equal will do.
    """
    return f"""
    WITH files AS (
        SELECT unnest(from_json($files, '[{{"file": "VARCHAR", "digests": "UBIGINT[]"}}]'),
            max_depth := 2)
    ), held AS (
        SELECT file, unnest(digests) AS one, true AS is_held FROM files
    ), tensors AS (
        SELECT run_id, attempt, if(bytes IS NULL, NULL, rank) AS rank, train_step, job_step AS step,
            path, bytes, if(bytes IS NULL, 0, number) AS number, time, digest,
            unnest(keys) AS key, unnest(digests) AS one
        FROM ({views.saves(where)})
    ), pairs AS (
        SELECT DISTINCT file, run_id, train_step, path FROM {pairs}
    ), compared AS (
        SELECT * EXCLUDE (time, digest, one, is_held), max(time) AS time, min(digest) AS digest,
            count(is_held) > 0 AS is_held, max(one) > 0 AS is_telling
        FROM tensors JOIN pairs USING (run_id, train_step, path) LEFT JOIN held USING (file, one)
        GROUP BY ALL
    )
    SELECT file, run_id, attempt, rank, train_step, step, epoch(max(time)) AS time, path, bytes,
        min(digest) AS digest, count(*) AS tensors,
        coalesce(list(key ORDER BY key) FILTER (NOT is_held), []) AS missing
    FROM compared GROUP BY file, run_id, attempt, rank, train_step, step, path, bytes, number"""


def closest_saves(store: Store, files: Mapping[str, set[int]]) -> dict[str, list[Save]]:
    """By path, the saves that share most with a file's tensors, and any under that path.

    The best is first.
    """
    related = store.rows(
        """SELECT run_id FROM internal.all_checkpoints
        WHERE path IN (SELECT unnest($paths)) OR renamed_to IN (SELECT unnest($paths))
        UNION SELECT run_id
        FROM (SELECT run_id, unnest(digests) AS one FROM internal.all_checkpoints)
        WHERE one IN (SELECT unnest(from_json($digests, '["UBIGINT"]')))""",
        {"paths": list(files), "digests": json.dumps(list(set().union(*files.values()) - {0}))},
    )
    pairs = """(SELECT file, tensors.* FROM tensors JOIN held USING (one) WHERE one > 0
        UNION ALL SELECT file, tensors.* FROM tensors JOIN files ON path = file)"""
    query = f"""{_compared(among("run_id", [row["run_id"] for row in related]), pairs)}
        HAVING bool_or(is_held AND is_telling) OR path = file
        QUALIFY path = file
            OR 100 >= row_number() OVER (PARTITION BY file ORDER BY len(missing), tensors DESC)
        ORDER BY missing = [] DESC, tensors - len(missing) DESC, path = file DESC, time DESC"""
    found: dict[str, list[Save]] = {path: [] for path in files}
    paths = list(files)
    for start in range(0, len(paths), _FILES_AT_ONCE):
        some = {path: files[path] for path in paths[start : start + _FILES_AT_ONCE]}
        for row in store.rows(query, {"files": _json(some)}):
            found[row.pop("file")].append(Save(**row))
    return found


def saves_beside(store: Store, save: Save, digests: set[int]) -> list[Save]:
    """Those of the same step, with what these tensors lack of each."""
    where = f"""run_id = {literal(save.run_id)} AND attempt = {save.attempt:d}
        AND step = {save.train_step:d}"""
    query = f"SELECT * EXCLUDE file FROM ({_compared(where, 'files, tensors')}) ORDER BY path"
    return [Save(**row) for row in store.rows(query, {"files": _json({"": digests})})]


def _json(files: Mapping[str, set[int]]) -> str:
    """DuckDB binds a long list of numbers slowly."""
    return json.dumps([{"file": path, "digests": list(own or {0})} for path, own in files.items()])


@dataclass(frozen=True)
class Lineage:
    loaded: list[Load]
    loaded_by: list[Load]


def of_run(store: Store, run_id: str) -> Lineage:
    """What a run loaded, and other runs' loads of what it saved."""
    own_rows = f"run_id = {literal(run_id)}"
    # Linking a load takes far longer than finding the runs that have a digest or a path in common.
    related = store.rows(
        f"""WITH saved AS NOT MATERIALIZED (
            SELECT run_id, unnest([digest, path, renamed_to]) AS mark FROM internal.all_checkpoints
        ), loaded AS (
            SELECT run_id, unnest([digest, path]) AS mark FROM internal.all_loads
        ), loaders AS (
            SELECT run_id FROM loaded
            WHERE {own_rows} OR mark IN (SELECT mark FROM saved WHERE {own_rows})
        )
        FROM loaders UNION SELECT run_id FROM saved
        WHERE mark IN (SELECT mark FROM loaded SEMI JOIN loaders USING (run_id))"""
    )
    if not related:
        return Lineage([], [])
    linked = views.linked_loads(among("run_id", [row["run_id"] for row in related]))
    rows = store.rows(
        f"""SELECT lineage.run_id, own.name, attempt, train_step, step, path, source_run_id,
            source.name AS source_name, source_attempt, source_step, source_train_step, source_path
        FROM {linked} AS lineage JOIN runs AS own USING (run_id)
            LEFT JOIN runs AS source ON source.run_id = source_run_id
        WHERE {literal(run_id)} IN (lineage.run_id, source_run_id) ORDER BY time, path"""
    )
    loads = [Load(**row) for row in rows]
    own = [load for load in loads if load.run_id == run_id]
    return Lineage(own, [load for load in loads if load.run_id != run_id])
