"""The store's tables, in the schema `internal`. Users query the views built on them instead.

The loader, the Parquet files and the views all read these declarations. The database itself is
built by the Alembic revisions in migrations/, so a new column needs one; a test compares the two.
They are plain data because importing SQLAlchemy would slow down every command that syncs.

There are no keys: one process writes at a time, and an index would be copied at every sync.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tracker import migrations
from tracker.runners.probe.events import StepEvent

MIGRATIONS = Path(migrations.__file__).parent
# Oldest first. From the file names, so that opening a current store need not import Alembic.
REVISIONS = tuple(sorted(path.name[1:5] for path in MIGRATIONS.glob("versions/r*.py")))


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    description: str = ""  # for users; a column without one is left out of the views
    expression: str = ""  # computes it in a view
    stored_as: str = ""  # its name in the table, if that differs

    @property
    def stored_name(self) -> str:
        return self.stored_as or self.name


class Table:
    def __init__(self, name: str, *columns: Column, order: str = "", weight: str = "1") -> None:
        """Only a large table has an `order`: its older rows move to Parquet files, sorted by it."""
        self.name = name
        self.order = order
        self.weight = weight  # SQL for a row's size, in units of about 20 bytes
        self.types = {column.stored_name: column.type for column in columns}
        self.doubles = [column for column, type in self.types.items() if type == "DOUBLE"]
        self.public = tuple(column for column in columns if column.description)
        # What to select from, so as to include the rows in Parquet files.
        self.all_rows = f"internal.all_{name}" if order else f"internal.{name}"


@dataclass(frozen=True)
class PerParameter:
    """A step's packed array: a list in `checksum_lists`, and a column of the view `checksums`."""

    packed: Callable[[StepEvent], str | None]
    item_type: str  # as it is packed: such as UBIGINT, USMALLINT or FLOAT
    column: Column


# A new one goes at the top.
PER_PARAMETER: tuple[PerParameter, ...] = (
    PerParameter(
        lambda step: step.digests,
        "UBIGINT",
        Column(
            "digest",
            "VARCHAR",
            "A checksum of the rank's shard. Equal bits give equal digests.",
            expression="printf('%016x', digests)",
            stored_as="digests",
        ),
    ),
    PerParameter(
        lambda step: step.norms,
        "FLOAT",
        Column("norm", "DOUBLE", "The L2 norm of the rank's shard.", stored_as="norms"),
    ),
)


def _private(**types: str) -> tuple[Column, ...]:
    return tuple(Column(name, type) for name, type in types.items())


## Columns that mean the same everywhere

RUN = Column("run_id", "VARCHAR", "The run's id.")
ATTEMPT = Column("attempt", "INTEGER", "Which start of the job, from 0. Each restart adds one.")
RANK = Column("rank", "INTEGER", "The global rank; null for a driver or an imported run.")
PROCESS = (RUN, ATTEMPT, RANK)
TIME = Column("time", "TIMESTAMP", "When it was recorded, in UTC.")
MODEL = Column("model", "VARCHAR", "Which model, in a job with several.")
PARAMETER = Column("parameter", "VARCHAR", "Its name in the unwrapped model.")
# Stored as a count within the attempt, since the attempt's `start` may be learnt only later.
JOB_STEP = Column(
    "job_step",
    "BIGINT",
    "The job's own step number, which continues after a restart.",
    expression="attempt_step + if(rank IS NULL, 0, coalesce(start, 0))",
    stored_as="attempt_step",
)
TRAIN_STEP = Column("train_step", "BIGINT", "The rank's step at the time; joins `steps.step`.")
_LOGGED_STEP = Column("step", "BIGINT", "The step that the script gave.")
_LOGGED_JOB_STEP = replace(
    JOB_STEP, description="`train_step` by the job's own count; null for an imported run."
)
_KEY = Column("key", "VARCHAR", "The name that it was logged under.")
_VALUE = Column("value", "DOUBLE", "NaN and the infinities are kept.")

## The store's own records

STORE = Table("store", *_private(generation="VARCHAR", home="VARCHAR", views="VARCHAR"))
# See `state.ImportRecord`.
IMPORTS = Table(
    "imports",
    *_private(run_id="VARCHAR", signature="VARCHAR", settled="BIGINT", status="VARCHAR"),
    *_private(live="BOOLEAN", assessment="VARCHAR", layout="VARCHAR", problem="VARCHAR"),
)
# See `event_rows.Cursor`.
LOGS = Table(
    "logs",
    *PROCESS,
    *_private(log="VARCHAR", position="BIGINT", host="VARCHAR", pid="BIGINT"),
    *_private(names="VARCHAR", width="INTEGER", tables="INTEGER", holdings="JSON"),
    *_private(lines="BIGINT", saves="BIGINT", count="JSON"),
)
# See `event_rows.SharedRows`.
SHARED = Table("shared", *_private(run_id="VARCHAR", names="VARCHAR[]", lists="BIGINT"))
# The Parquet files.
SEGMENTS = Table(
    "segments",
    RUN,
    *_private(table_name="VARCHAR", path="VARCHAR", crc="BIGINT", revision="VARCHAR"),
)
# The last step and time of the rows that have been sealed, so that a list of runs opens no file.
ENDS = Table("ends", *PROCESS, *_private(is_logged="BOOLEAN", step="BIGINT", time="TIMESTAMP"))

## From a run's assessment

# The whole of it, compressed.
ASSESSMENTS = Table("assessments", *_private(run_id="VARCHAR", json="BLOB"))
# `start` is the job's steps before the attempt.
ATTEMPTS = Table(
    "attempts",
    *_private(run_id="VARCHAR", attempt="INTEGER", start="BIGINT", data_ranks="INTEGER[]"),
)
# See `assessment.Whole`.
WHOLES = Table(
    "wholes",
    *(RUN, ATTEMPT, MODEL, PARAMETER),
    *_private(stage="INTEGER", position="INTEGER", note="VARCHAR"),
    *_private(ranks="INTEGER[]", updating_ranks="INTEGER[]"),
    order="position",
    weight="1 + len(updating_ranks) // 10",
)
RUNS = Table(
    "runs",
    RUN,
    Column("name", "VARCHAR", "Not necessarily unique."),
    Column("project", "VARCHAR", "The project that it belongs to."),
    Column("group", "VARCHAR", 'Its group. This is an SQL keyword, so write `"group"`.'),
    Column("status", "VARCHAR", "running, finished, failed, killed, lost or hung."),
    Column("started_at", "TIMESTAMP", "In UTC."),
    Column("ended_at", "TIMESTAMP", "In UTC; null while the run may still grow."),
    Column("exit_code", "INTEGER", "The job's; -n for signal n."),
    Column("attempts", "INTEGER", "How many times the job started."),
    Column("world_size", "INTEGER", "Ranks in the last attempt."),
    Column("steps", "BIGINT", "The step that the job has reached, over all of its attempts."),
    Column("final_loss", "DOUBLE", "The loss at the end: a mean over the last epoch or steps."),
    Column("layout", "VARCHAR", "The parallel strategy, such as dp2 × tp2."),
    Column("errors", "INTEGER", "Unresolved findings of severity error."),
    Column("warnings", "INTEGER", "Unresolved findings of severity warning."),
    Column("tags", "VARCHAR[]", "Its tags."),
    Column("notes", "VARCHAR", "Its note."),
    Column("archived", "BOOLEAN", "Whether lists of runs leave it out."),
    Column("command", "VARCHAR[]", "The command and its arguments."),
    Column("config", "JSON", "What the script gave as its configuration."),
    Column("summary", "JSON", "What the script gave as its results."),
    Column("provenance", "JSON", "The git commit, host and versions."),
)
RANKS = Table(
    "ranks",
    *PROCESS,
    Column("host", "VARCHAR", "The machine that it ran on."),
    Column("pid", "BIGINT", "Its process id there."),
    Column("device", "VARCHAR", "Where its parameters are, such as cuda:3."),
    Column("steps", "BIGINT", "The updates that it completed itself."),
    Column("exit_code", "INTEGER", "-n for signal n; null while it runs, or if unknown."),
    Column("job_step", "BIGINT", "The step that it reached, by the job's own count."),
)
FINDINGS = Table(
    "findings",
    RUN,
    ATTEMPT,
    Column("id", "VARCHAR", "Unique in its run, and unchanged as the finding grows."),
    Column("position", "INTEGER", "Its place in the run's list; 1 is the root cause."),
    Column("kind", "VARCHAR", "Such as replica_desync or hang."),
    Column("severity", "VARCHAR", "error, warning or info."),
    Column("step", "BIGINT", "The first step affected; joins `steps.step`."),
    Column("job_step", "BIGINT", "That step by the job's own count, as in `summary`."),
    Column("ranks", "INTEGER[]", "The ranks at fault."),
    Column("parameters", "VARCHAR[]", "The parameters affected."),
    Column("summary", "VARCHAR", "What happened."),
    Column("advice", "VARCHAR", "What to do."),
    Column("evidence", "JSON", "The facts behind it."),
    Column("resolved", "BOOLEAN", "Whether it is over, like a stall that has ended."),
    Column("caused_by", "VARCHAR", "The id of the finding that it follows from."),
    Column("superseded", "BOOLEAN", "Whether the job has been started again since."),
)
ALERTS = Table(
    "alerts",
    *PROCESS,
    TIME,
    Column("step", "BIGINT", "The step that was last logged, or the job's."),
    Column("source", "VARCHAR", "script, for a call of `alert`, or threshold."),
    Column("severity", "VARCHAR", "error, warning or info."),
    Column("title", "VARCHAR", "The script's, or the threshold."),
    Column("text", "VARCHAR", "What happened."),
)
COVERAGE = Table(
    "coverage",
    RUN,
    Column("ranks_expected", "INTEGER", "The world size."),
    Column("ranks_recorded", "INTEGER", "Ranks that wrote a log."),
    Column("steps_compared", "BIGINT", "Steps at which ranks were compared."),
    Column("parameters", "INTEGER", "Parameters seen."),
    Column("parameters_compared", "INTEGER", "Those with a replica to compare with."),
    Column("not_checked", "VARCHAR[]", "A sentence for each thing that was not checked."),
)
LAYOUT = Table(
    "layout",
    RUN,
    ATTEMPT,
    MODEL,
    PARAMETER,
    Column("role", "VARCHAR", "copy (a replica), shard, tied, single or unknown."),
    Column("reason", "VARCHAR", "How the role is known."),
    Column("groups", "INTEGER[][]", "Each inner list holds ranks whose values must be equal."),
    Column("position", "INTEGER"),
    order="position",
    weight="1 + len(flatten(groups)) // 20",
)

## From events

# Includes step 0, the weights before training.
STEPS = Table(
    "steps",
    *PROCESS,
    Column("step", "BIGINT", "The rank's updates, applied or skipped, from 1 in each attempt."),
    JOB_STEP,
    TIME,
    Column("step_time", "DOUBLE", "Seconds since the step before.", stored_as="seconds"),
    Column("loss", "DOUBLE", "Unscaled, summed over the step's backward passes."),
    Column("grad_norm", "DOUBLE", "Before clipping, where that can be seen."),
    Column("overflow", "BOOLEAN", "Whether the gradient scaler skipped it; null without one."),
    Column("loss_scale", "DOUBLE", "The gradient scaler's scale.", stored_as="scale"),
    Column("lr", "DOUBLE", "The first parameter group's learning rate."),
    Column("model", "VARCHAR", "The model that it updated, or that model's part."),
    Column("losses", "JSON", "By model, where it updated several with a loss each."),
    Column("digest", "VARCHAR"),
    Column("list", "BIGINT"),  # its row in `checksum_lists`
    *_private(samples="BIGINT", tokens="BIGINT"),
    order="attempt, step, rank",
)
# In microseconds. They are no columns of `steps`, since a GPU's come with a later step.
PHASE_COLUMNS = ("data", "forward", "backward", "optimizer", "waiting", "other")
PHASES = Table(
    "phases",
    *PROCESS,
    *_private(step="BIGINT", on_gpu="BOOLEAN", **dict.fromkeys(PHASE_COLUMNS, "BIGINT")),
    order="attempt, step, rank",
)
# The lists hold the probe's `norm_codes`, for the rows of `parameters` that `names` picks.
NORM_ARRAYS = ("grad_norms", "update_norms", "weight_norms")
NORM_LISTS = Table(
    "norm_lists",
    *PROCESS,
    *_private(step="BIGINT", attempt_step="BIGINT", names="VARCHAR"),
    *_private(update_error="DOUBLE", after_clipping="BOOLEAN"),
    *_private(**dict.fromkeys(NORM_ARRAYS, "USMALLINT[]")),
    order="attempt, step, rank",
    weight="1 + coalesce(len(grad_norms), len(update_norms), 0) // 8",
)
# A step's per-parameter values, stored once for all the ranks that agree on them. `names` picks
# the rows of `parameters` that name them, and `content` is a hash of the row.
CHECKSUM_LISTS = Table(
    "checksum_lists",
    RUN,
    *_private(list="BIGINT", step="BIGINT", names="VARCHAR", content="VARCHAR"),
    *(Column(one.column.stored_name, f"{one.item_type}[]") for one in PER_PARAMETER),
    order="step, list",
    weight="1 + len(digests) // 2",
)
# A row per `parameters` event. `offsets` has each shard's, which is all that tells ranks apart.
PARAMETER_TABLES = Table(
    "parameter_tables",
    *PROCESS,
    *_private(version="INTEGER", names="VARCHAR", offsets="BIGINT[][]"),
    order="attempt, rank, version",
)
# Stored once for all the ranks that list the same parameters; `names` is a hash of that list.
PARAMETERS = Table(
    "parameters",
    *_private(run_id="VARCHAR", names="VARCHAR"),
    MODEL,
    PARAMETER,
    Column("position", "INTEGER", "Its place among the rank's parameters, from 0."),
    Column("shape", "BIGINT[]", "Of the rank's shard."),
    Column("dtype", "VARCHAR", "Such as bfloat16."),
    Column("module", "VARCHAR", "The class of the module that owns it."),
    Column("trainable", "BOOLEAN", "Whether it requires a gradient."),
    Column("optimizer", "INTEGER", "The optimizer that holds it, from 0."),
    Column("full_shape", "BIGINT[]", "Of the whole tensor, for a DTensor."),
    Column(
        "shard_offset",
        "BIGINT[]",
        "Where the shard starts in it.",
        expression='coalesce(offsets[position + 1], "offset")',
        stored_as="offset",
    ),
    Column("placements", "VARCHAR[]", "Per mesh axis: replicate, partial or shard:<dim>."),
    order="position, names",
)
COLLECTIVES = Table(
    "collectives",
    *PROCESS,
    Column("step", "BIGINT", "The step that it was called in."),
    Column("process_group", "VARCHAR", "The group's name."),
    Column("seq", "BIGINT", "Its number in that group."),
    Column("op", "VARCHAR", "Such as all_reduce or send."),
    Column("peer", "INTEGER", "The other global rank of a send or a receive."),
    JOB_STEP,
    order="attempt, step, process_group, seq, rank",
)
METRICS = Table(
    "metrics",
    *PROCESS,
    _LOGGED_STEP,
    TRAIN_STEP,
    TIME,
    _KEY,
    _VALUE,
    Column("source", "VARCHAR", "What logged it, such as tracker, tensorboard or import."),
    _LOGGED_JOB_STEP,
    order="key, step",
)
MEDIA = Table(
    "media",
    *PROCESS,
    _LOGGED_STEP,
    TRAIN_STEP,
    TIME,
    _KEY,
    Column("kind", "VARCHAR", "histogram, text, image, audio, video, figure or table."),
    Column("data", "JSON", "`edges` and `counts`; `text`; `file` and `caption`; or `columns`."),
    _LOGGED_JOB_STEP,
    order="key, step",
    weight="1 + strlen(data) // 20",
)
TABLE_ROWS = Table(
    "table_rows",
    *PROCESS,
    _LOGGED_STEP,
    TRAIN_STEP,
    TIME,
    _KEY,
    Column("number", "BIGINT", "Its place in the table, from 0."),
    Column("cells", "JSON", "By column, as in `cells->>'prompt'` or `cells.reward::DOUBLE`."),
    _LOGGED_JOB_STEP,
    order="key, step, number",
    weight="1 + strlen(cells) // 20",
)
CONSOLE = Table(
    "console",
    *PROCESS,
    TIME,
    TRAIN_STEP,
    Column("number", "BIGINT", "Orders the lines of one process, from 1."),
    Column("stream", "VARCHAR", "stdout or stderr."),
    Column("line", "VARCHAR", "The text."),
    _LOGGED_JOB_STEP,
    order="attempt, rank, number",
    weight="1 + strlen(line) // 40",
)
SYSTEM = Table(
    "system",
    *PROCESS,
    Column("host", "VARCHAR", "The machine."),
    Column("pid", "BIGINT", "The process that was measured."),
    TIME,
    Column("key", "VARCHAR", "Such as cpu_percent, memory_bytes or gpu.0.percent."),
    _VALUE,
    order="key, host, pid, time",
)
# Each save, and each rename of one. `number` orders those of a process.
CHECKPOINTS = Table(
    "checkpoints",
    *PROCESS,
    TIME,
    JOB_STEP,
    *_private(step="BIGINT", path="VARCHAR", bytes="BIGINT"),
    *_private(number="BIGINT", renamed_to="VARCHAR"),
    *_private(digest="VARCHAR", digests="UBIGINT[]", keys="VARCHAR[]"),
    order="time",
    weight="1 + coalesce(len(digests), 0)",
)
LOADS = Table(
    "loads",
    *PROCESS,
    TIME,
    JOB_STEP,
    *_private(step="BIGINT", path="VARCHAR"),
    *_private(digest="VARCHAR", digests="UBIGINT[]", distributed="BOOLEAN"),
    order="time",
    weight="1 + len(digests) // 2",
)
_PATH = Column("path", "VARCHAR", "Within the project.")
_RECORDED = (RUN, ATTEMPT, Column("time", "TIMESTAMP"))
# `text` is stored once for each run and digest.
SOURCES = Table(
    "sources",
    *_RECORDED,
    _PATH,
    Column("role", "VARCHAR", "script, config, module, notebook, or logged by `log_code`."),
    Column("digest", "VARCHAR", "The SHA-256 of its text. Equal files have equal digests."),
    Column("text", "VARCHAR", "With secrets masked; null if it was left out."),
    Column("note", "VARCHAR", "Why it was left out, or may not be what ran."),
    order="path",
    weight="5 + coalesce(strlen(text), 0) // 20",
)
# A row with no path stands for the event, so that a clean working tree shows.
DIFFS = Table(
    "diffs",
    *_RECORDED,
    Column("git_commit", "VARCHAR", "The commit that it differs from."),
    _PATH,
    Column("diff", "VARCHAR", "A unified diff, with secrets masked; null if it was left out."),
    Column("note", "VARCHAR", "Why it was left out."),
    order="path",
    weight="5 + coalesce(strlen(diff), 0) // 20",
)
PACKAGES = Table(
    "packages",
    *_RECORDED,
    Column("name", "VARCHAR", "In lower case, with hyphens."),
    Column("version", "VARCHAR", "As installed."),
    Column("source", "VARCHAR", "The URL or folder that it came from; null for an index."),
    order="name",
    weight="2",
)
ENVIRONMENT = Table(
    "environment",
    *_RECORDED,
    Column("key", "VARCHAR", "Such as python, cuda or gpu. A variable's name starts with `$`."),
    Column("value", "VARCHAR", "With secrets masked."),
    order="key",
    weight="2",
)
EVENTS = Table(
    "events",
    *PROCESS,
    TIME,
    Column("type", "VARCHAR", "See the log format."),
    Column("data", "JSON", "Its fields, except lists of tensors; null for frequent types."),
    order="type, time",
    weight="1 + coalesce(strlen(data), 0) // 20",
)

ASSESSMENT_TABLES = (ASSESSMENTS, ATTEMPTS, RUNS, RANKS, FINDINGS, ALERTS, COVERAGE)
EVENT_TABLES = (
    *(SOURCES, DIFFS, PACKAGES, ENVIRONMENT),
    *(STEPS, PHASES, NORM_LISTS, CHECKSUM_LISTS, PARAMETER_TABLES, PARAMETERS, COLLECTIVES),
    *(METRICS, MEDIA, TABLE_ROWS, CONSOLE, SYSTEM, CHECKPOINTS, LOADS, EVENTS),
)
RUN_TABLES = (IMPORTS, LOGS, SHARED, ENDS, LAYOUT, WHOLES, *ASSESSMENT_TABLES, *EVENT_TABLES)
TABLES = (STORE, SEGMENTS, *RUN_TABLES)
LARGE_TABLES = frozenset(table for table in TABLES if table.order)
