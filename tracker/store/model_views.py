"""The sources and columns of the views on a whole model's norms, and on the time of its steps."""

from tracker.runners.probe.norm_codes import ABSENT, NON_FINITE, ONE, PER_DOUBLING, ZERO
from tracker.store.schema import ATTEMPT, JOB_STEP, MODEL, PARAMETER, PROCESS, RUN, Column

_JOB_STEP = Column("job_step", "BIGINT", JOB_STEP.description)
_STEP = Column("step", "BIGINT", "As in `steps`.")
_STARTS = "LEFT JOIN internal.attempts USING (run_id, attempt)"


def _norm(codes: str) -> str:
    return f"""CASE {codes}[place] WHEN {ABSENT} THEN NULL WHEN {ZERO} THEN 0 WHEN {NON_FINITE}
        THEN 'NaN'::DOUBLE ELSE pow(2, ({codes}[place]::DOUBLE - {ONE}) / {PER_DOUBLING}) END"""


def _whole(norm: str) -> str:
    """Null until every shard has been reported."""
    is_complete = f"count({norm}) = max(shards) FILTER ({norm} NOT NULL)"
    return f"if({is_complete}, sqrt(sum({norm} * {norm})), NULL)"


def _shards(ranks: str) -> str:
    return f"""(SELECT run_id, attempt, model, parameter, stage, position, note,
        len({ranks}) AS shards, unnest({ranks}) AS rank FROM internal.all_wholes)"""


# Steps are chosen before their lists are taken apart, and each value is picked from its list before
# the later joins, which would copy the list.
_PLACES = """(SELECT run_id, names, model, parameter, position + 1 AS place
    FROM internal.all_parameters)"""
_STEPS = "run_id, attempt, rank, step"
_KEYS = "run_id, attempt, step, job_step, model, parameter, stage, position, note"
_WEIGHTS = f"""SELECT {_KEYS}, shards, weight FROM (
    SELECT {_STEPS}, job_step, model, parameter, norms[place]::DOUBLE AS weight FROM (
        SELECT {_STEPS}, job_step, names, norms FROM internal.all_checksum_lists JOIN (
            SELECT {_STEPS}, {JOB_STEP.expression} AS job_step, list
            FROM internal.all_steps {_STARTS}
            SEMI JOIN (SELECT run_id, attempt, unnest(ranks) AS rank FROM internal.all_wholes)
            USING (run_id, attempt, rank)
        ) USING (run_id, step, list)
    ) JOIN {_PLACES} USING (run_id, names)
) JOIN {_shards("ranks")} USING (run_id, attempt, rank, model, parameter)"""
_CHANGES = f"""SELECT {_KEYS}, shards, gradient, change, prior, update_error, after_clipping FROM (
    SELECT {_STEPS}, job_step, model, parameter, update_error, after_clipping,
        {_norm("grad_norms")} AS gradient, {_norm("update_norms")} AS change,
        {_norm("weight_norms")} AS prior
    FROM (SELECT *, {JOB_STEP.expression} AS job_step FROM internal.all_norm_lists {_STARTS})
    JOIN {_PLACES} USING (run_id, names)
) JOIN {_shards("updating_ranks")} USING (run_id, attempt, rank, model, parameter)"""

NORMS_SOURCE = f"""(
    SELECT {_KEYS}, {_whole("weight")} AS weight_norm, {_whole("gradient")} AS grad_norm,
        {_whole("change")} AS update_norm, {_whole("prior")} AS prior,
        max(update_error) AS error, bool_or(after_clipping) AS clipped
    FROM ({_WEIGHTS} UNION ALL BY NAME {_CHANGES}) GROUP BY {_KEYS}
) WHERE coalesce(weight_norm, grad_norm, update_norm) IS NOT NULL"""
NORMS_COLUMNS = (
    RUN,
    ATTEMPT,
    Column("step", "BIGINT", "As in `steps`; 0 is the start."),
    _JOB_STEP,
    MODEL,
    PARAMETER,
    Column("weight_norm", "DOUBLE", "The L2 norm of its weights after the step."),
    Column("grad_norm", "DOUBLE", "Of its gradient, unscaled and before clipping; null if none."),
    Column("update_norm", "DOUBLE", "Of the step's change to its weights; at some steps only."),
    Column(
        "update_ratio",
        "DOUBLE",
        "`update_norm` over the weights' norm before the step; null where that was 0.",
        "update_norm / nullif(prior, 0)",
    ),
    Column(
        "is_estimate",
        "BOOLEAN",
        "Whether `update_norm` and `update_ratio` are estimates.",
        "if(update_norm IS NULL, NULL, update_norm > 0 AND coalesce(error, 0) > 0)",
    ),
    Column(
        "update_error",
        "DOUBLE",
        "A bound on their relative error, which 999 in 1,000 estimates keep.",
        "CASE WHEN update_norm = 0 THEN 0 WHEN update_norm > 0 THEN coalesce(error, 0) END::DOUBLE",
    ),
    Column(
        "after_clipping",
        "BOOLEAN",
        "Whether a framework had clipped the gradient before it could be read.",
        "if(grad_norm IS NULL, NULL, coalesce(clipped, false))",
    ),
    Column("stage", "INTEGER", "Its pipeline stage, only where several stages use its name."),
    Column("position", "INTEGER", "Orders the run's parameters as the model does."),
    Column("note", "VARCHAR", "Set where ranks differ, so that one of them stands for all."),
)

_PHASES = {
    "data": "Seconds in a DataLoader's `next`.",
    "forward": "Seconds in forward passes. Without a DataLoader, in all code that leads to one.",
    "backward": "Seconds in backward passes.",
    "optimizer": "Seconds in the optimizer's step.",
    "waiting": "Seconds spent waiting for other ranks.",
    "other": "Seconds in the rest, such as logging, evaluation and clipping.",
}
STEP_TIMES_SOURCE = f"""(
    SELECT run_id, attempt, rank, step, {JOB_STEP.expression} AS job_step, samples, tokens, on_gpu,
        coalesce(({" + ".join(_PHASES)}) / 1e6, if(step > 1, seconds, NULL)) AS step_time,
        {", ".join(f"{phase} / 1e6 AS {phase}" for phase in _PHASES)},
        list_contains(data_ranks, rank) AS counts, len(data_ranks) AS parts
    FROM internal.all_steps LEFT JOIN internal.all_phases USING (run_id, attempt, rank, step)
    {_STARTS} WHERE step > 0
)"""
STEP_TIMES_COLUMNS = (
    *PROCESS,
    _STEP,
    _JOB_STEP,
    Column("step_time", "DOUBLE", "The sum of the phases, or else as in `steps`. Null at step 1."),
    *(Column(phase, "DOUBLE", description) for phase, description in _PHASES.items()),
    Column("on_gpu", "BOOLEAN", "Whether the phases were timed on the GPU; null without phases."),
    Column("samples", "BIGINT", "Those that the rank trained on; null unless that is certain."),
    Column("tokens", "BIGINT", "Likewise, padding included."),
)


def _of_job(count: str) -> str:
    return f"if(count({count}) = any_value(parts), sum({count}), NULL) AS {count}"


THROUGHPUT_SOURCE = f"""(
    SELECT run_id, attempt, step, min(job_step) AS job_step, avg(step_time) AS step_time,
        {_of_job("samples")}, {_of_job("tokens")}
    FROM {STEP_TIMES_SOURCE} WHERE counts GROUP BY run_id, attempt, step
) WHERE samples IS NOT NULL"""
THROUGHPUT_COLUMNS = (
    RUN,
    ATTEMPT,
    _STEP,
    _JOB_STEP,
    Column("step_time", "DOUBLE", "As in `step_times`; the mean of the ranks that split the data."),
    Column("samples", "BIGINT", "Over all ranks. A batch that ranks share counts once."),
    Column("tokens", "BIGINT", "Likewise, padding included; null unless batches show them."),
    Column("samples_per_second", "DOUBLE", "Of this step.", "samples / nullif(step_time, 0)"),
    Column("tokens_per_second", "DOUBLE", "Of this step.", "tokens / nullif(step_time, 0)"),
)
