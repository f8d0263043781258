"""Views of what the script logs, prints and saves, and of the logs themselves."""

from dataclasses import replace

from tracker.store.view import Column, View
from tracker.store.views.keys import ATTEMPT, JOB_STEP, PROCESS, RANK, RUN, TIME, placed

_STEP = Column("step", "BIGINT", "The step that the caller gave.")
_TRAIN_STEP = Column("train_step", "BIGINT", "The rank's step at the time; joins `steps.step`.")
_JOB_STEP = replace(
    JOB_STEP, description="`train_step` by the job's own count; null for an import."
)
_KEY = Column("key", "VARCHAR", "The name that it was logged under.")
_VALUE = Column("value", "DOUBLE", "NaN and the infinities are kept.")

METRICS = View(
    "metrics",
    "A row per logged value.",
    placed("internal.all_metrics"),
    (
        *PROCESS,
        _STEP,
        _TRAIN_STEP,
        TIME,
        _KEY,
        _VALUE,
        Column("source", "VARCHAR", "tracker, tensorboard, wandb or import."),
        _JOB_STEP,
    ),
)

MEDIA = View(
    "media",
    "A row per logged histogram, image or text.",
    placed("internal.all_media"),
    (
        *PROCESS,
        _STEP,
        _TRAIN_STEP,
        TIME,
        _KEY,
        Column("kind", "VARCHAR", "histogram, image or text."),
        Column("data", "JSON", "`edges` and `counts`; `file` and `caption`; or `text`."),
        _JOB_STEP,
    ),
)

CONSOLE = View(
    "console",
    "A row per line that a process printed.",
    placed("internal.all_console"),
    (
        *PROCESS,
        TIME,
        _TRAIN_STEP,
        Column("number", "BIGINT", "Orders the lines of one process, from 1."),
        Column("stream", "VARCHAR", "stdout or stderr."),
        Column("line", "VARCHAR", "The text."),
        _JOB_STEP,
    ),
)

SYSTEM = View(
    "system",
    "A row per sample of CPU, memory or GPU use.",
    # The supervisor knows only a pid, and may sample it before the process takes its rank.
    """internal.all_system AS sample LEFT JOIN (
        SELECT run_id, host, pid, min(attempt) AS attempt, arg_min(rank, attempt) AS rank
        FROM internal.logs WHERE rank IS NOT NULL GROUP BY ALL
    ) AS process USING (run_id, host, pid)""",
    (
        RUN,
        replace(
            ATTEMPT,
            expression="if(sample.rank IS NULL, coalesce(process.attempt, sample.attempt), "
            "sample.attempt)",
        ),
        replace(RANK, expression="coalesce(sample.rank, process.rank)"),
        Column("host", "VARCHAR", "The machine."),
        Column("pid", "BIGINT", "The process that was measured."),
        TIME,
        Column("key", "VARCHAR", "Such as cpu_percent, memory_bytes or gpu.0.percent."),
        _VALUE,
    ),
)

CHECKPOINTS = View(
    "checkpoints",
    "A row per checkpoint saved.",
    # A rename belongs to the last save before it under that name and at that step.
    placed("""(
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
        TIME,
        Column(
            "path",
            "VARCHAR",
            "Where it was saved, or the script then moved it.",
            "coalesce(last_path, path)",
        ),
        Column("bytes", "BIGINT", "Its size."),
        replace(_TRAIN_STEP, expression="saved.step"),
        replace(JOB_STEP, description="The same as `step`."),
    ),
)

EVENTS = View(
    "events",
    "A row per event in the logs.",
    "internal.all_events",
    (
        *PROCESS,
        TIME,
        Column("type", "VARCHAR", "See the log format."),
        Column("data", "JSON", "Its fields, less those per tensor; null for frequent types."),
    ),
)
