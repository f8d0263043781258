"""The sources and columns of the views on a whole model's norms, and on the time of its steps."""

from tracker.runners.probe.norm_codes import ABSENT, NON_FINITE, ONE, PER_DOUBLING, ZERO
from tracker.store.schema import ATTEMPT, JOB_STEP, MODEL, PARAMETER, PROCESS, RUN, Column

_JOB_STEP = Column("job_step", "BIGINT", JOB_STEP.description)
_STEP = Column("step", "BIGINT", "As in `steps`.")
_STARTS = "LEFT JOIN internal.attempts USING (run_id, attempt)"


def _norm(codes: str) -> str:
    return f"""CASE {codes}[place] WHEN {ABSENT} THEN NULL WHEN {ZERO} THEN 0 WHEN {NON_FINITE}
        THEN 'NaN'::DOUBLE ELSE pow(2, ({codes}[place]::DOUBLE - {ONE}) / {PER_DOUBLING}) END"""


def _by_shard(which: str) -> str:
    """A row for each step and shard of the parameters that `which` picks from `wholes`.

    Steps are chosen before their lists are taken apart, and each value is picked from its list
    before the last join, which would copy the list.
    """
    shards = f"""(SELECT *, len(ranks) AS holders, len(updating_ranks) AS updaters,
        unnest(updating_ranks) AS rank FROM internal.all_wholes WHERE {which})"""
    return f"""SELECT {_KEYS}, stage, note, holders, updaters, gradient, change, prior,
        if(holds, weight, NULL) AS weight, update_error AS error, after_clipping AS clipped
    FROM (
        SELECT run_id, attempt, rank, step, job_step, model, parameter, update_error,
            after_clipping, norms[place]::DOUBLE AS weight, {_norm("grad_norms")} AS gradient,
            {_norm("update_norms")} AS change, {_norm("weight_norms")} AS prior
        FROM (
            SELECT run_id, attempt, rank, step, job_step, coalesce(c.names, n.names) AS names,
                norms, grad_norms, update_norms, weight_norms, update_error, after_clipping
            FROM (
                SELECT run_id, attempt, rank, step, {JOB_STEP.expression} AS job_step, list
                FROM internal.all_steps SEMI JOIN {shards} USING (run_id, attempt, rank) {_STARTS}
            ) LEFT JOIN internal.all_checksum_lists AS c USING (run_id, step, list)
            LEFT JOIN internal.all_norm_lists AS n USING (run_id, attempt, rank, step)
        ) JOIN (
            SELECT run_id, names, model, parameter, position + 1 AS place
            FROM internal.all_parameters
        ) USING (run_id, names)
    ) JOIN (
        SELECT *, if(holders = updaters, true, list_contains(ranks, rank)) AS holds FROM {shards}
    ) USING (run_id, attempt, rank, model, parameter)"""


def _whole(norm: str, shards: str = "updaters") -> str:
    """Null until every shard has been reported, unless one of them is not finite."""
    total = f"sqrt(sum({norm} * {norm}))"
    return f"if(count({norm}) = max({shards}) OR NOT isfinite({total}), {total}, NULL) AS {norm}"


_KEYS = "run_id, attempt, step, job_step, model, parameter, position"
# Grouping is most of the cost, and a parameter in one piece needs none.
NORMS_SOURCE = f"""(
    {_by_shard("len(updating_ranks) = 1")} UNION ALL BY NAME
    SELECT {_KEYS}, any_value(stage) AS stage, any_value(note) AS note,
        {_whole("weight", "holders")}, {_whole("gradient")}, {_whole("change")}, {_whole("prior")},
        max(error) AS error, bool_or(clipped) AS clipped
    FROM ({_by_shard("len(updating_ranks) > 1")}) GROUP BY {_KEYS}
) WHERE coalesce(weight, gradient, change) IS NOT NULL"""
NORMS_COLUMNS = (
    RUN,
    ATTEMPT,
    Column("step", "BIGINT", "As in `steps`; 0 is the start."),
    _JOB_STEP,
    MODEL,
    PARAMETER,
    Column("weight_norm", "DOUBLE", "The L2 norm of its weights after the step.", "weight"),
    Column(
        "grad_norm",
        "DOUBLE",
        "Of its gradient, unscaled and before clipping; null if none.",
        "gradient",
    ),
    Column(
        "update_norm",
        "DOUBLE",
        "Of the step's change to its weights; at some steps only.",
        "change",
    ),
    Column(
        "update_ratio",
        "DOUBLE",
        "`update_norm` over the weights' norm before the step; null where that was 0.",
        "change / nullif(prior, 0)",
    ),
    Column(
        "is_estimate",
        "BOOLEAN",
        "Whether `update_norm` and `update_ratio` are estimates.",
        "if(change IS NULL, NULL, change > 0 AND coalesce(error, 0) > 0)",
    ),
    Column(
        "update_error",
        "DOUBLE",
        "A bound on their relative error, which 999 in 1,000 estimates keep.",
        "CASE WHEN change = 0 THEN 0 WHEN change > 0 THEN coalesce(error, 0) END::DOUBLE",
    ),
    Column(
        "after_clipping",
        "BOOLEAN",
        "Whether a framework had clipped the gradient before it could be read.",
        "if(gradient IS NULL, NULL, coalesce(clipped, false))",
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
