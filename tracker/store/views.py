"""The views that users query. They hold no data, so a change to them needs no migration."""

import re
from dataclasses import dataclass, replace

from tracker.store import schema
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

_CHECKPOINTS = View(
    "checkpoints",
    "A row per checkpoint saved.",
    # A rename belongs to the last save before it under that name and at that step.
    _with_job_step("""(
        SELECT *, arg_max(renamed_to, number) OVER (
            PARTITION BY run_id, attempt, rank, step, path, saves) AS last_path
        FROM (
            SELECT *, count(*) FILTER (renamed_to IS NULL) OVER (
                PARTITION BY run_id, attempt, rank, step, path ORDER BY number) AS saves
            FROM internal.all_checkpoints
        )
    ) AS saved""")
    + " WHERE renamed_to IS NULL",
    (
        *PROCESS,
        replace(JOB_STEP, name="step", description="The job's steps completed before it."),
        schema.TIME,
        Column("path", "VARCHAR", "Where it was saved or last moved.", "coalesce(last_path, path)"),
        Column("bytes", "BIGINT", "Its size."),
        replace(schema.TRAIN_STEP, expression="saved.step"),
        replace(JOB_STEP, description="The same as `step`."),
    ),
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
    _view_of(
        schema.COLLECTIVES,
        "A row per recorded collective: of the first steps, and before a stall, error or exit.",
    ),
    _view_of(schema.FINDINGS, "A row per finding."),
    _view_of(
        schema.LAYOUT,
        "A row per parameter and role: which ranks hold replicas of it, and how tracker knows.",
    ),
    _view_of(schema.COVERAGE, "A row per run: what was checked in its last attempt."),
    _view_of(schema.METRICS, "A row per logged value."),
    _view_of(schema.MEDIA, "A row per logged histogram, image or text."),
    _view_of(schema.CONSOLE, "A row per line that a process printed."),
    _SYSTEM,
    _CHECKPOINTS,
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
