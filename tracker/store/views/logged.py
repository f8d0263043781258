"""Views of what the script logs, prints and saves, and of the logs themselves."""

from dataclasses import replace

from tracker.store.view import Column, View
from tracker.store.views.keys import ATTEMPT, PROCESS, RANK, RUN, TIME

_STEP = Column("step", "BIGINT", "The step that the caller gave.")
_TRAIN_STEP = Column("train_step", "BIGINT", "The rank's step at the time; joins `steps.step`.")
_KEY = Column("key", "VARCHAR", "The name that it was logged under.")
_VALUE = Column("value", "DOUBLE", "NaN and the infinities are kept.")

METRICS = View(
    "metrics",
    "A row per logged value.",
    "internal.all_metrics",
    (
        *PROCESS,
        _STEP,
        _TRAIN_STEP,
        TIME,
        _KEY,
        _VALUE,
        Column("source", "VARCHAR", "tracker, tensorboard, wandb or import."),
    ),
)

MEDIA = View(
    "media",
    "A row per logged histogram, image or text.",
    "internal.all_media",
    (
        *PROCESS,
        _STEP,
        _TRAIN_STEP,
        TIME,
        _KEY,
        Column("kind", "VARCHAR", "histogram, image or text."),
        Column("data", "JSON", "`edges` and `counts`; `file` and `caption`; or `text`."),
    ),
)

CONSOLE = View(
    "console",
    "A row per line that a process printed.",
    "internal.all_console",
    (
        *PROCESS,
        TIME,
        _TRAIN_STEP,
        Column("number", "BIGINT", "Orders the lines of one process, from 1."),
        Column("stream", "VARCHAR", "stdout or stderr."),
        Column("line", "VARCHAR", "The text."),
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
    "internal.all_checkpoints",
    (
        *PROCESS,
        Column("step", "BIGINT", "The steps completed before it."),
        TIME,
        Column("path", "VARCHAR", "Where it was saved."),
        Column("bytes", "BIGINT", "Its size."),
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
