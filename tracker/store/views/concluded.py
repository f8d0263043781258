"""Views of what the detectors conclude."""

from tracker.store.view import Column, View
from tracker.store.views.keys import ATTEMPT, MODEL, PARAMETER, PROCESS, RUN

RUNS = View(
    "runs",
    "A row per run.",
    "internal.runs",
    (
        RUN,
        Column("name", "VARCHAR", "Not necessarily unique."),
        Column("project", "VARCHAR", "The project that it belongs to."),
        Column("group", "VARCHAR", "Its group. The word is SQL's own, so quote it."),
        Column("status", "VARCHAR", "running, finished, failed, killed, lost or hung."),
        Column("started_at", "TIMESTAMP", "In UTC."),
        Column("ended_at", "TIMESTAMP", "In UTC; null while the run may still grow."),
        Column("exit_code", "INTEGER", "The job's; -n for signal n."),
        Column("attempts", "INTEGER", "How often the job started."),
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
    ),
)

RANKS = View(
    "ranks",
    "A row per process of the job.",
    "internal.ranks",
    (
        *PROCESS,
        Column("host", "VARCHAR", "The machine that it ran on."),
        Column("pid", "BIGINT", "Its process id there."),
        Column("device", "VARCHAR", "Where its parameters are, such as cuda:3."),
        Column("steps", "BIGINT", "The updates that it completed itself."),
        Column("exit_code", "INTEGER", "-n for signal n; null while it runs, or if unknown."),
        Column("job_step", "BIGINT", "The step that it reached, by the job's own count."),
    ),
)

FINDINGS = View(
    "findings",
    "A row per finding.",
    "internal.findings",
    (
        RUN,
        ATTEMPT,
        Column("id", "VARCHAR", "Unique in its run; it stays as the finding grows."),
        Column("position", "INTEGER", "Its place in the run's list; 1 is the root cause."),
        Column("kind", "VARCHAR", "Such as replica_desync or hang."),
        Column("severity", "VARCHAR", "error, warning or info."),
        Column("step", "BIGINT", "The first step affected; joins `steps.step`."),
        Column("job_step", "BIGINT", "That step by the job's own count, as in `summary`."),
        Column("ranks", "INTEGER[]", "The ranks at fault."),
        Column("parameters", "VARCHAR[]", "The parameters affected."),
        Column("summary", "VARCHAR", "What happened."),
        Column("advice", "VARCHAR", "What to do."),
        Column("evidence", "JSON", "What it rests on."),
        Column(
            "resolved", "BOOLEAN", "Whether it has passed, as a stall or a restarted crash has."
        ),
        Column("caused_by", "VARCHAR", "The id of the finding that it follows from."),
        Column("superseded", "BOOLEAN", "Whether the job has been started again since."),
    ),
)

LAYOUT = View(
    "layout",
    "A row per parameter and role: which ranks hold copies of it, and why that is believed.",
    "internal.all_layout",
    (
        RUN,
        ATTEMPT,
        MODEL,
        PARAMETER,
        Column("role", "VARCHAR", "copy, shard, tied, single or unknown."),
        Column("reason", "VARCHAR", "How the role is known."),
        Column("groups", "INTEGER[][]", "Each inner list holds ranks whose values must be equal."),
    ),
)

COVERAGE = View(
    "coverage",
    "A row per run: what was checked in its last attempt.",
    "internal.coverage",
    (
        RUN,
        Column("ranks_expected", "INTEGER", "The world size."),
        Column("ranks_recorded", "INTEGER", "Ranks that wrote a log."),
        Column("steps_compared", "BIGINT", "Steps at which ranks were compared."),
        Column("parameters", "INTEGER", "Parameters seen."),
        Column("parameters_compared", "INTEGER", "Those with a copy to compare with."),
        Column("not_checked", "VARCHAR[]", "A sentence for each gap."),
    ),
)
