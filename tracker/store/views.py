"""The views that users query. They hold no data, so a change to them needs no migration."""

import re
from dataclasses import dataclass, replace

from tracker.store import model_views, schema
from tracker.store.connection import literal
from tracker.store.files import short_hash
from tracker.store.schema import JOB_STEP, PER_PARAMETER, PROCESS, Column, Table


@dataclass(frozen=True)
class View:
    """Described once, for SQL, the docs and the dashboard."""

    name: str
    description: str
    source: str  # all that follows FROM
    columns: tuple[Column, ...]

    def definition(self) -> str:
        selected = ", ".join(map(_selected, self.columns))
        return (
            f'CREATE OR REPLACE VIEW "{self.name}" AS SELECT {selected} FROM {self.source};\n'
            f'COMMENT ON VIEW "{self.name}" IS {literal(self.description)};\n'
        )


def _selected(column: Column) -> str:
    stored = f'"{column.stored_name}"::{column.type}'
    return f'{column.expression or stored} AS "{column.name}"'


def _with_job_step(source: str) -> str:
    """Adds the attempt's `start`, which the expression of `JOB_STEP` needs."""
    return f"{source} LEFT JOIN internal.attempts USING (run_id, attempt)"


def _view_of(table: Table, description: str, where: str = "true") -> View:
    source = _with_job_step(table.all_rows) if JOB_STEP.stored_as in table.types else table.all_rows
    return View(table.name, description, f"{source} WHERE {where}", table.public)


_STEP_OR_START = Column(
    "step", "BIGINT", "As in `steps`; the weights are those after it, and 0 is the start."
)
*_LATER_QUANTITIES, _DIGEST, _NORM = (one.column for one in PER_PARAMETER)
_LISTS = [one.column.stored_name for one in PER_PARAMETER]

_CHECKSUMS = View(
    "checksums",
    "A row per rank, recorded step and parameter.",
    # Unnested before the join, so that a filter on the parameter runs once for all replicas.
    _with_job_step(
        "(SELECT run_id, attempt, rank, step, attempt_step, list FROM internal.all_steps)"
    )
    + f"""
    JOIN (
        SELECT run_id, step, list, model, parameter, {", ".join(_LISTS)}
        FROM (
            SELECT run_id, step, list, names, unnest(range(len(digests))) AS position,
                {", ".join(f"unnest({name}) AS {name}" for name in _LISTS)}
            FROM internal.all_checksum_lists
        ) JOIN internal.all_parameters USING (run_id, names, position)
    ) USING (run_id, step, list)""",
    (
        *PROCESS,
        _STEP_OR_START,
        schema.MODEL,
        schema.PARAMETER,
        _DIGEST,
        _NORM,
        JOB_STEP,
        *reversed(_LATER_QUANTITIES),  # the newest last, so that no column changes its position
    ),
)

_MODEL_CHECKSUMS = View(
    "model_checksums",
    "A row per rank and step, even where `checksums` skips steps. The fast way to compare ranks.",
    _with_job_step("internal.all_steps") + " WHERE digest IS NOT NULL",
    (*PROCESS, _STEP_OR_START, Column("digest", "VARCHAR", "Of all the rank's weights."), JOB_STEP),
)

_PARAMETERS = View(
    "parameters",
    "A row per rank and parameter, as it was last seen.",
    """internal.all_parameter_tables JOIN internal.all_parameters USING (run_id, names)
    QUALIFY 1 = row_number() OVER (
        PARTITION BY run_id, attempt, rank, model, parameter ORDER BY version DESC, position)""",
    (*PROCESS, *schema.PARAMETERS.public),
)

_SYSTEM = View(
    "system",
    "A row per sample of CPU, memory or GPU use.",
    # The supervisor knows only a pid, and may sample it before the process takes its rank.
    """internal.all_system AS sample LEFT JOIN (
        SELECT run_id, host, pid, min(attempt) AS attempt, arg_min(rank, attempt) AS rank
        FROM internal.logs WHERE rank IS NOT NULL GROUP BY ALL
    ) AS process USING (run_id, host, pid)""",
    (
        schema.RUN,
        replace(
            schema.ATTEMPT,
            expression="if(sample.rank IS NULL, coalesce(process.attempt, sample.attempt), "
            "sample.attempt)",
        ),
        replace(schema.RANK, expression="coalesce(sample.rank, process.rank)"),
        *(column for column in schema.SYSTEM.public if column not in PROCESS),
    ),
)


def saves(where: str = "true") -> str:
    """`where` may pick runs, attempts and steps."""
    # A rename belongs to the last save before it under that name and at that step.
    renamed = f"""(
        SELECT *, arg_max(renamed_to, number) OVER (
            PARTITION BY run_id, attempt, rank, step, path, saves) AS last_path
        FROM (
            SELECT *, count(*) FILTER (renamed_to IS NULL) OVER (
                PARTITION BY run_id, attempt, rank, step, path ORDER BY number) AS saves
            FROM internal.all_checkpoints WHERE {where}
        )
    )"""
    return f"""SELECT run_id, attempt, rank, number, time, bytes, digest, digests, keys,
        step AS train_step, {JOB_STEP.expression} AS job_step, coalesce(last_path, path) AS path
        FROM {_with_job_step(renamed)} WHERE renamed_to IS NULL"""


_DIGEST_OF_ALL = Column("digest", "VARCHAR", "Of its tensors, whatever their names and order.")

_CHECKPOINTS = View(
    "checkpoints",
    "A row per checkpoint saved.",
    f"({saves()})",
    (
        *PROCESS,
        Column("step", "BIGINT", "The job's steps completed before it.", "job_step"),
        schema.TIME,
        Column("path", "VARCHAR", "Where it was saved or last moved."),
        Column("bytes", "BIGINT", "Its size."),
        schema.TRAIN_STEP,
        Column("job_step", "BIGINT", "The same as `step`."),
        _DIGEST_OF_ALL,
    ),
)


def linked_loads(runs: str = "true") -> str:
    """The view `lineage` as it would be with only the runs for which this SQL holds."""
    # A load may take only part of a file, and a distributed one may cut it into other shards.
    return f"""(
        WITH saves AS ({saves(runs)}), loads AS (
            SELECT *, step AS train_step, {JOB_STEP.expression} AS job_step
            FROM {_with_job_step("internal.all_loads")} WHERE {runs}
            QUALIFY 1 = row_number() OVER (
                PARTITION BY run_id, attempt, step, path ORDER BY rank, time DESC)
        ), pairs AS (
            SELECT loads AS load, saves AS save, 'weights' AS matched_by
            FROM loads JOIN saves USING (digest)
            UNION ALL SELECT loads, saves, 'path' FROM loads JOIN saves USING (path)
            WHERE loads.distributed OR list_has_all(saves.digests, loads.digests)
            UNION ALL SELECT loads, NULL, NULL FROM loads
        )
        SELECT load.run_id, load.attempt, load.train_step, load.job_step AS step, load.time,
            load.path, load.digest, matched_by, save.run_id AS source_run_id,
            save.attempt AS source_attempt, save.job_step AS source_step,
            save.train_step AS source_train_step, save.path AS source_path
        FROM pairs WHERE save IS NULL OR save.time <= load.time
        QUALIFY 1 = row_number() OVER (
            PARTITION BY load.run_id, load.attempt, load.step, load.path
            ORDER BY matched_by DESC NULLS LAST, save.path = load.path DESC, save.time DESC)
    )"""


_LINEAGE = View(
    "lineage",
    "A row per checkpoint loaded, with the run that saved it.",
    linked_loads(),
    (
        schema.RUN,
        schema.ATTEMPT,
        Column("step", "BIGINT", "The job's steps completed before it."),
        Column("train_step", "BIGINT", "Those of the attempt: 0 for a checkpoint to start from."),
        schema.TIME,
        Column("path", "VARCHAR", "Where it was loaded from."),
        _DIGEST_OF_ALL,
        Column(
            "source_run_id", "VARCHAR", "The run that saved it; null if none in this store did."
        ),
        Column("source_attempt", "INTEGER", "The attempt that saved it."),
        Column("source_step", "BIGINT", "As `checkpoints.step`, of that save."),
        Column("source_train_step", "BIGINT", "As `checkpoints.train_step`."),
        Column("source_path", "VARCHAR", "As `checkpoints.path`."),
        Column("matched_by", "VARCHAR", "`weights`, or `path` after a partial or resharded load."),
    ),
)

_FILES = View(
    "files",
    "A row per file that the script saved, as it was last copied.",
    """internal.all_events WHERE type = 'file'
    QUALIFY 1 = row_number() OVER (PARTITION BY run_id, data->>'name' ORDER BY time DESC)""",
    (
        *PROCESS,
        schema.TIME,
        Column("name", "VARCHAR", "Its path, relative to `run.dir`.", "data->>'name'"),
        Column("bytes", "BIGINT", "Its size.", "try_cast(data->>'bytes' AS BIGINT)"),
        Column("file", "VARCHAR", "Its copy, relative to the run's folder.", "data->>'file'"),
        Column("masked", "BOOLEAN", "Whether it lost a secret.", "json_exists(data, 'masked')"),
    ),
)


def _latest(table: Table, description: str, key: str, source: str = "") -> View:
    """Of what several processes of an attempt have recorded under one key."""
    last = f"row_number() OVER (PARTITION BY run_id, attempt, {key} ORDER BY time DESC) = 1"
    rows = f"{source or table.all_rows} WHERE {key} IS NOT NULL QUALIFY {last}"
    return View(table.name, description, rows, table.public)


_CODE = (
    _latest(
        schema.SOURCES,
        "A row per attempt and file of the job's own code.",
        "path",
        """(SELECT * REPLACE (max(text) OVER (PARTITION BY run_id, digest) AS text)
        FROM internal.all_sources)""",
    ),
    _latest(schema.DIFFS, "A row per attempt and file with uncommitted changes.", "path"),
    _latest(schema.PACKAGES, "A row per attempt and package of the job's Python.", "name"),
    _latest(schema.ENVIRONMENT, "A row per attempt and version, device or variable.", "key"),
)

VIEWS = (
    _view_of(schema.RUNS, "A row per run."),
    _view_of(schema.RANKS, "A row per process of the job."),
    _view_of(
        schema.STEPS,
        "A row per rank and update. Models that take turns, as in a GAN, share a `job_step`.",
        where="step > 0",
    ),
    _CHECKSUMS,
    _MODEL_CHECKSUMS,
    _PARAMETERS,
    View(
        "parameter_norms",
        "A row per step and whole parameter: shards are summed, and replicas count once.",
        model_views.NORMS_SOURCE,
        model_views.NORMS_COLUMNS,
    ),
    View(
        "step_times",
        "A row per rank and step, with its time by phase.",
        model_views.STEP_TIMES_SOURCE,
        model_views.STEP_TIMES_COLUMNS,
    ),
    View(
        "throughput",
        "A row per step whose samples could be counted, over the whole job.",
        model_views.THROUGHPUT_SOURCE,
        model_views.THROUGHPUT_COLUMNS,
    ),
    _view_of(
        schema.COLLECTIVES,
        "A row per recorded collective: of the first steps, and before a stall, error or exit.",
    ),
    _view_of(schema.FINDINGS, "A row per finding."),
    _view_of(schema.ALERTS, "A row per alert: the latest 200 of each run."),
    _view_of(
        schema.LAYOUT,
        "A row per parameter and role: which ranks hold replicas of it, and how tracker knows.",
    ),
    _view_of(schema.COVERAGE, "A row per run: what was checked in its last attempt."),
    _view_of(schema.METRICS, "A row per logged value."),
    _view_of(schema.MEDIA, "A row per logged histogram, text, image, sound, video or figure."),
    _view_of(schema.TABLE_ROWS, "A row per row of a logged table."),
    _FILES,
    _view_of(schema.CONSOLE, "A row per line that a process printed."),
    _SYSTEM,
    _CHECKPOINTS,
    _LINEAGE,
    *_CODE,
    _view_of(schema.EVENTS, "A row per event in the logs."),
)
DEFINITIONS = "".join(view.definition() for view in VIEWS)
DIGEST = short_hash(DEFINITIONS.encode())


def needed_by(query: str) -> tuple[View, ...]:
    """The views that a query may read. Defining one over Parquet files opens each of them."""
    words = set(re.findall(r"\w+", query.lower()))
    if words & {"show", "information_schema", "duckdb_views", "duckdb_columns"}:
        return VIEWS
    return tuple(view for view in VIEWS if view.name in words)
